#pragma once

#include "cuda/device/ptx/memory.cuh"

inline void load_matrices_transposed(uint32_t (&to)[4], shared_address row) {
  const int g = thread_index() % WARP / 4, t = thread_index() % 4;
  load_matrices(to, row);
  for (uint32_t &word : to) {
    uint16_t low = shuffle(word, 8 * t + g / 2) >> g % 2 * 16,
             high = shuffle(word, 8 * t + 4 + g / 2) >> g % 2 * 16;
    word = low | uint32_t(high) << 16;
  }
}
