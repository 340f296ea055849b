// What a warp's lanes do together: shfl, vote, redux and elect. Every lane must take part.
#pragma once

#include "cuda/ptx/types.cuh"

DEVICE void sync_warp() { __syncwarp(); }

// The whole warp must take part.
template <class Word>
DEVICE Word shuffle(Word value, int from_lane) {
  return __shfl_sync(~0U, value, from_lane);
}

// True for one lane of a warp, all of which must call it. Unlike a test of the lane's number, it lets the
// compiler issue copies from uniform registers.
DEVICE bool elect_one() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// A bit for each lane whose condition holds. The whole warp must take part.
DEVICE uint32_t warp_ballot(bool condition) { return __ballot_sync(~0U, condition); }

// The whole warp must take part.
DEVICE int warp_min(int value) { return __reduce_min_sync(~0U, value); }

// The union of every lane's bits. The whole warp must take part.
DEVICE uint32_t warp_or(uint32_t bits) { return __reduce_or_sync(~0U, bits); }
