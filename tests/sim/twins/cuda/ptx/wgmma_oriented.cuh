#pragma once

#include "cuda/ptx/wgmma.cuh"

template <class T, bool A_TRANSPOSED, bool B_TRANSPOSED, int COUNT>
void wgmma_oriented(float (&sums)[COUNT], uint64_t a, uint64_t b) {
  sim::wgmma({sums, 2 * COUNT, a, b, nullptr, 0, is_bf16<T>, A_TRANSPOSED, B_TRANSPOSED});
}
