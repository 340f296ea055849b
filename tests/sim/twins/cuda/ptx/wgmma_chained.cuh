#pragma once

#include "cuda/ptx/wgmma.cuh"

template <class T, bool B_TRANSPOSED, bool OVERWRITES = false, int COUNT>
void wgmma_from_registers(float (&sums)[COUNT], const uint32_t (&a)[4], uint64_t b) {
  sim::wgmma({sums, 2 * COUNT, 0, b, nullptr, 0, is_bf16<T>, false, B_TRANSPOSED, a, OVERWRITES});
}

template <class T>
void wgmma_overwriting(float (&sums)[32], uint64_t a, uint64_t b) {
  sim::wgmma({sums, 64, a, b, nullptr, 0, is_bf16<T>, false, false, nullptr, true});
}

template <int COUNT>
void pin_operands(uint32_t (&)[COUNT][4]) {}
