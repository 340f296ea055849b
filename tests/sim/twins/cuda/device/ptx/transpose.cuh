#pragma once

#include "cuda/device/ptx/memory.cuh"

inline uint32_t transpose_matrix(uint32_t pair) {
  const int g = thread_index() % WARP / 4, t = thread_index() % 4;
  uint32_t low = shuffle(pair, 8 * t + g / 2), high = shuffle(pair, 8 * t + 4 + g / 2);
  return (low >> g % 2 * 16 & 0xFFFF) | high >> g % 2 * 16 << 16;
}

inline void load_matrices_transposed(uint32_t (&to)[4], shared_address row) {
  load_matrices(to, row);
  for (uint32_t &pair : to) pair = transpose_matrix(pair);
}
