#pragma once

#include "sim.h"

inline uint32_t lanes_where(bool condition) {
  const int lane = sim::thread_index() % WARP;
  uint32_t lanes = uint32_t(condition) << lane;
  for (int flip = 1; flip < WARP; flip *= 2) lanes |= sim::shuffle(lanes, lane ^ flip);
  return lanes;
}

inline int lowest_bit(uint32_t bits) { return __builtin_ctz(bits); }

inline int count_bits(uint32_t bits) { return __builtin_popcount(bits); }

inline uint32_t bits_of_all_lanes(uint32_t bits) {
  for (int gap = 1; gap < WARP; gap *= 2) bits |= sim::shuffle(bits, sim::thread_index() % WARP ^ gap);
  return bits;
}
