#pragma once

#include "sim.h"

inline uint32_t lanes_where(bool condition) {
  const int lane = sim::thread_index() % WARP;
  uint32_t lanes = uint32_t(condition) << lane;
  for (int flip = 1; flip < WARP; flip *= 2) lanes |= sim::shuffle(lanes, lane ^ flip);
  return lanes;
}

inline int lowest_lane(uint32_t lanes) { return __builtin_ctz(lanes); }
