/* What the GPU's routing kernels and their launch code share. */
#pragma once

#include "routing/format/problems.h"

enum { SORT_THREADS = 1024, COMBINE_THREADS = 128 };

/* The columns that a thread of the combining kernel takes. */
HOST_DEVICE int combined_columns(const combine_problem *p) { return p->is_aligned ? 8 : 1; }
