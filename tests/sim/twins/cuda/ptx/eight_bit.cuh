#pragma once

#include <type_traits>

#include "quantize/eight_bit.h"
#include "cuda/ptx/number.cuh"
#include "sim.h"

template <int PAIR>
uint32_t extend_signs(uint32_t bytes) {
  return uint16_t(int8_t(bytes >> 16 * PAIR)) | uint32_t(uint16_t(int8_t(bytes >> (16 * PAIR + 8)))) << 16;
}

template <class T>
uint32_t multiply_add_pair(uint32_t a, uint32_t b, uint32_t c) {
  auto half = [&](int shift) {
    return fmaf(widen<T>(a >> shift), widen<T>(b >> shift), widen<T>(c >> shift));
  };
  return round_pair<T>(half(0), half(16));
}

inline uint32_t round_to_bytes(const float (&values)[4], thin_dtype dtype) {
  uint32_t word = 0;
  for (int at = 0; at < 4; at++) word |= uint32_t(float_to_byte(values[at], dtype)) << 8 * at;
  return word;
}

inline uint32_t round_to_int8(const float (&values)[4]) { return round_to_bytes(values, THIN_I8); }

inline uint32_t round_to_e4m3(const float (&values)[4]) {
  sim::require_sm90("a conversion to fp8");
  return round_to_bytes(values, THIN_F8_E4M3);
}

template <class Sum>
constexpr sim::byte_type operands_of =
    std::is_same_v<Sum, float> ? sim::byte_type::e4m3 : sim::byte_type::int8;

inline void mma_sparse_bytes(int32_t (&sums)[4], const uint32_t (&a)[4], const uint32_t (&b)[4],
                             uint32_t positions) {
  sim::mma({reinterpret_cast<float *>(sums), a, b, &positions, 0, false, sim::byte_type::int8});
}

template <class Word, int COUNT>
void pin_words(Word (&)[COUNT]) {}

template <int COUNT>
void pin_sums(int32_t (&)[COUNT]) {}

template <class T, int SELECTOR, int COUNT>
void wgmma_sparse_held(float (&sums)[COUNT], const uint32_t (&a)[4], uint64_t b, const uint32_t &positions) {
  sim::wgmma_operands operands = {sums, 2 * COUNT, 0, b, &positions, SELECTOR, is_bf16<T>};
  operands.a_registers = a;
  sim::wgmma(operands);
}

template <class Sum, int COUNT>
void wgmma_sparse_bytes(Sum (&sums)[COUNT], uint64_t a, uint64_t b, const uint32_t &positions) {
  sim::wgmma_operands operands = {reinterpret_cast<float *>(sums), 2 * COUNT, a, b, &positions, 0, false};
  operands.bytes = operands_of<Sum>;
  sim::wgmma(operands);
}
