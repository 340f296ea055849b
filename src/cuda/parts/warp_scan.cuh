// Prefix sums and maxima over a warp's lanes, all of which must take part.
#pragma once

#include "cuda/ptx/all.cuh"

struct prefix {
  int before, total;
};

// Both results include `start`.
template <class Join>
DEVICE prefix scan_warp(int start, int value, Join join) {
  const int lane = thread_index() % WARP;
  UNROLL for (int distance = 1; distance < WARP; distance *= 2) {
    const int earlier = shuffle(value, lane - distance);
    if (lane >= distance) value = join(earlier, value);
  }
  value = join(start, value);
  const int previous = shuffle(value, lane - 1);
  return {lane > 0 ? previous : start, shuffle(value, WARP - 1)};
}

DEVICE prefix sum_over_warp(int start, int value) {
  return scan_warp(start, value, [](int a, int b) { return a + b; });
}

DEVICE prefix max_over_warp(int start, int value) {
  return scan_warp(start, value, [](int a, int b) { return a > b ? a : b; });
}
