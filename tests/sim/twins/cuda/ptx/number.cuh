#pragma once

#include <cmath>

#include "quantize/eight_bit.h"
#include "sim.h"

template <class T>
uint32_t round_pair(float low, float high) {
  auto round = is_bf16<T> ? float_to_bf16 : float_to_f16;
  return round(low) | uint32_t(round(high)) << 16;
}

template <class T>
float widen(uint16_t bits) {
  return is_bf16<T> ? bf16_to_float(bits) : f16_to_float(bits);
}

inline float fast_exp2(float x) { return exp2f(x); }
inline float fast_reciprocal(float x) { return 1 / x; }

template <class T>
uint32_t fma_pair(uint32_t a, uint32_t b, uint32_t c) {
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
