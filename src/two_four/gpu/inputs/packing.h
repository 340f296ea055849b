/* Launching the pass that prunes and packs tokens. */
#pragma once

#include "two_four/inputs.h"

/* What it takes from the start of the job's workspace. A multiple of WORKSPACE_ALIGNMENT. */
size_t input_packing_bytes(const kernel_job *job);

/* Gives the product with the packed tokens. */
thin_status pack_inputs(const kernel_job *job, bool on_hopper, linear_problem *product);
