#pragma once

#include "sim.h"

template <class T>
void mma(float (&sums)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  sim::mma({sums, a, b, nullptr, 0, is_bf16<T>});
}

template <class T, int SELECTOR>
void mma_sparse(float (&sums)[4], const uint32_t (&a)[4], const uint32_t (&b)[4], uint32_t positions) {
  sim::mma({sums, a, b, &positions, SELECTOR, is_bf16<T>});
}
