/* Rounding x to 8 bits on the way into a linear kernel. */
#pragma once

#include "two_four/two_four.h"

/* The workspace that with_rounded_x takes from the start of a linear job's. A multiple of 256. */
size_t rounded_x_bytes(const kernel_job *job);

/* Copies the job's problem. If its weight quantises x, the copy has an 8-bit x that the device's kernels can
 * read, with its scales. On a GPU that x may have more columns than the weight, which are zero. */
thin_status with_rounded_x(const kernel_job *job, linear_problem *rounded);
