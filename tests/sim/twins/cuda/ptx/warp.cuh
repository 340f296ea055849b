#pragma once

#include <algorithm>
#include <cstring>

#include "cuda/ptx/thread.cuh"

inline void sync_warp() { sim::shuffle(0, 0); }

template <class Word>
Word shuffle(Word value, int from_lane) {
  static_assert(sizeof value == sizeof(uint32_t));
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  bits = sim::shuffle(bits, from_lane);
  memcpy(&value, &bits, sizeof bits);
  return value;
}

// Hardware may pick any lane, so pick one that code is unlikely to assume.
inline bool elect_one() {
  sim::require_sm90("elect");
  sync_warp();
  return thread_index() % WARP == 5;
}

inline uint32_t warp_ballot(bool condition) {
  const int lane = sim::thread_index() % WARP;
  uint32_t lanes = uint32_t(condition) << lane;
  for (int flip = 1; flip < WARP; flip *= 2) lanes |= sim::shuffle(lanes, lane ^ flip);
  return lanes;
}

inline int warp_min(int value) {
  for (int distance = 1; distance < WARP; distance *= 2)
    value = std::min(value, shuffle(value, thread_index() ^ distance));
  return value;
}

inline uint32_t warp_or(uint32_t bits) {
  for (int gap = 1; gap < WARP; gap *= 2) bits |= sim::shuffle(bits, sim::thread_index() % WARP ^ gap);
  return bits;
}
