// What a warp's lanes have in common.
#pragma once

#include "cuda/ptx/types.cuh"

// A bit for each lane whose condition holds. The whole warp must take part.
DEVICE uint32_t lanes_where(bool condition) { return __ballot_sync(~0U, condition); }

// `bits` is not zero.
DEVICE int lowest_bit(uint32_t bits) { return __ffs(bits) - 1; }

DEVICE int count_bits(uint32_t bits) { return __popc(bits); }

// The union of every lane's bits. The whole warp must take part.
DEVICE uint32_t bits_of_all_lanes(uint32_t bits) { return __reduce_or_sync(~0U, bits); }
