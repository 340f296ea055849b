#pragma once

#include "sim.h"

template <class T>
void mma(float (&acc)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  sim::mma({acc, a, b, nullptr, 0, is_bf16<T>});
}

template <class T, int SELECTOR>
void mma_sparse(float (&acc)[4], const uint32_t (&a)[4], const uint32_t (&b)[4], uint32_t metadata) {
  sim::mma({acc, a, b, &metadata, SELECTOR, is_bf16<T>});
}

inline void mma_sparse_8_bit(int32_t (&acc)[4], const uint32_t (&a)[4], const uint32_t (&b)[4],
                             uint32_t metadata) {
  sim::mma({reinterpret_cast<float *>(acc), a, b, &metadata, 0, false, sim::byte_type::int8});
}
