/* What the kernel for any GPU and its launch code share. */
#pragma once

#include "cuda/parts/grouped_schedule.h"
#include "two_four/gpu/params.h"

enum { SM80_BAND_TOKENS = 2048 }; /* whose tiles go together, so that their x stays in L2 */

typedef struct {
  linear_params linear;
  grouped_schedule grouped; /* a plain product has no experts */
} sm80_params;
