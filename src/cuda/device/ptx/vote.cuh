// What a warp's lanes have in common.
#pragma once

#include "cuda/device/types.cuh"

// A bit for each lane whose condition holds. The whole warp must take part.
DEVICE uint32_t lanes_where(bool condition) { return __ballot_sync(~0U, condition); }

// `lanes` is not zero.
DEVICE int lowest_lane(uint32_t lanes) { return __ffs(lanes) - 1; }
