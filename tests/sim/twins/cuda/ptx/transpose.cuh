#pragma once

#include "cuda/ptx/memory.cuh"

inline uint32_t transpose_matrix(uint32_t pair) {
  const int g = thread_index() % WARP / 4, t = thread_index() % 4;
  uint32_t low = shuffle(pair, 8 * t + g / 2), high = shuffle(pair, 8 * t + 4 + g / 2);
  return (low >> g % 2 * 16 & 0xFFFF) | high >> g % 2 * 16 << 16;
}

inline void store_matrices(shared_address row, const uint32_t (&from)[4]) {
  uint32_t turned[4];
  for (int at = 0; at < 4; at++) turned[at] = transpose_matrix(from[at]);
  store_matrices_transposed(row, turned);
}

inline void load_matrices_transposed(uint32_t (&to)[4], shared_address row) {
  load_matrices(to, row);
  for (uint32_t &word : to) word = transpose_matrix(word);
}
