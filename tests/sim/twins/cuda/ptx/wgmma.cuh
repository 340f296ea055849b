#pragma once

#include <type_traits>

#include "sim.h"

using sim::wgmma_commit;
using sim::wgmma_fence;

template <int PENDING>
void wgmma_wait() {
  sim::wgmma_wait(PENDING);
}

template <class Word, int COUNT>
void pin_registers(Word (&)[COUNT]) {}

template <class T, bool A_TRANSPOSED = false, bool B_TRANSPOSED = false, int COUNT>
void wgmma(float (&acc)[COUNT], uint64_t a, uint64_t b) {
  sim::wgmma({acc, 2 * COUNT, a, b, nullptr, 0, is_bf16<T>, A_TRANSPOSED, B_TRANSPOSED});
}

template <class T, int SELECTOR, bool OVERWRITES = false, int COUNT>
void wgmma_sparse(float (&acc)[COUNT], uint64_t a, uint64_t b, const uint32_t &metadata) {
  sim::wgmma({acc, 2 * COUNT, a, b, &metadata, SELECTOR, is_bf16<T>, false, false, nullptr, OVERWRITES});
}

template <bool OVERWRITES = false, class Acc, int COUNT>
void wgmma_sparse_8_bit(Acc (&acc)[COUNT], uint64_t a, uint64_t b, const uint32_t &metadata) {
  sim::wgmma_operands operands = {reinterpret_cast<float *>(acc), 2 * COUNT, a, b, &metadata, 0, false};
  operands.overwrites = OVERWRITES;
  operands.bytes = std::is_same_v<Acc, float> ? sim::byte_type::e4m3 : sim::byte_type::int8;
  sim::wgmma(operands);
}

template <class T>
void wgmma_overwriting(float (&acc)[32], uint64_t a, uint64_t b) {
  sim::wgmma({acc, 64, a, b, nullptr, 0, is_bf16<T>, false, false, nullptr, true});
}

template <class T, bool B_TRANSPOSED, bool OVERWRITES = false, int COUNT>
void wgmma_rs(float (&acc)[COUNT], const uint32_t (&a)[4], uint64_t b) {
  sim::wgmma({acc, 2 * COUNT, 0, b, nullptr, 0, is_bf16<T>, false, B_TRANSPOSED, a, OVERWRITES});
}

template <class T, int SELECTOR, bool OVERWRITES = false, int COUNT>
void wgmma_sparse_rs(float (&acc)[COUNT], const uint32_t (&a)[4], uint64_t b, const uint32_t &metadata) {
  sim::wgmma({acc, 2 * COUNT, 0, b, &metadata, SELECTOR, is_bf16<T>, false, false, a, OVERWRITES});
}
