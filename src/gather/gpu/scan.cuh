// Prefix sums over a block's threads.
#pragma once

#include "cuda/ptx/all.cuh"

struct prefix_sum {
  int before, total;
};

// Every thread calls it. `scratch` has a word for each warp, and is in use until the block's next sync.
template <int WARPS>
DEVICE prefix_sum scan_block(int value, shared_address scratch) {
  const int lane = thread_index() % WARP, warp = thread_index() / WARP;
  int through = value;
  UNROLL for (int distance = 1; distance < WARP; distance *= 2) {
    int earlier = shuffle(through, lane - distance);
    if (lane >= distance) through += earlier;
  }
  if (lane == WARP - 1) store_shared(scratch + 4 * warp, through);
  sync_block();
  prefix_sum sum = {through - value, 0};
  UNROLL for (int first = 0; first < WARPS; first += 4) {
    auto totals = load_shared<packet<int, 4>>(scratch + 4 * first);
    UNROLL for (int at = 0; at < 4; at++) {
      sum.before += first + at < warp ? totals.at[at] : 0;
      sum.total += totals.at[at];
    }
  }
  return sum;
}
