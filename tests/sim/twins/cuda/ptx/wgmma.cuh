#pragma once

#include "sim.h"

using sim::wgmma_begin;
using sim::wgmma_commit;

template <int PENDING>
void wgmma_wait() {
  sim::wgmma_wait(PENDING);
}

template <int COUNT>
void pin_sums(float (&)[COUNT]) {}

template <class T, int COUNT>
void wgmma(float (&sums)[COUNT], uint64_t a, uint64_t b) {
  sim::wgmma({sums, 2 * COUNT, a, b, nullptr, 0, is_bf16<T>});
}

template <class T, int SELECTOR, int COUNT>
void wgmma_sparse(float (&sums)[COUNT], uint64_t a, uint64_t b, const uint32_t &positions) {
  sim::wgmma({sums, 2 * COUNT, a, b, &positions, SELECTOR, is_bf16<T>});
}
