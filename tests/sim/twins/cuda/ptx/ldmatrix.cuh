#pragma once

#include "cuda/ptx/warp.cuh"

using sim::ldmatrix;
using sim::stmatrix_trans;

inline uint32_t movmatrix_trans(uint32_t pair) {
  const int g = thread_index() % WARP / 4, t = thread_index() % 4;
  uint32_t low = shuffle(pair, 8 * t + g / 2), high = shuffle(pair, 8 * t + 4 + g / 2);
  return (low >> g % 2 * 16 & 0xFFFF) | high >> g % 2 * 16 << 16;
}

inline void ldmatrix_trans(uint32_t (&to)[4], shared_address row) {
  ldmatrix(to, row);
  for (uint32_t &word : to) word = movmatrix_trans(word);
}

inline void stmatrix(shared_address row, const uint32_t (&from)[4]) {
  uint32_t turned[4];
  for (int at = 0; at < 4; at++) turned[at] = movmatrix_trans(from[at]);
  stmatrix_trans(row, turned);
}
