// Conversions and arithmetic: cvt, fma, ex2 and rcp.
#pragma once

#include "cuda/ptx/types.cuh"

// Rounds two values to nearest even. `low` takes the lower address.
template <class T>
DEVICE uint32_t round_pair(float low, float high) {
  uint32_t pair;
  if constexpr (is_bf16<T>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class T>
DEVICE float widen(uint16_t bits) {
  if constexpr (is_bf16<T>) return __uint_as_float(uint32_t(bits) << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// These two are good to about two units in the last place, and flush subnormals to zero.
DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// a * b + c for both 16-bit numbers of a pair, subnormal ones included.
template <class T>
DEVICE uint32_t fma_pair(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (is_bf16<T>) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

// These two round to nearest even, with the first value in the low byte. The values must be in range.
DEVICE uint32_t round_to_int8(const float (&values)[4]) {
  uint32_t words[4];  // adding 1.5 * 2^23 leaves the whole number in the low bits, faster than a conversion
  UNROLL for (int at = 0; at < 4; at++) words[at] = __float_as_uint(__fadd_rn(values[at], 0x1.8p23F));
  return __byte_perm(__byte_perm(words[0], words[1], 0x40), __byte_perm(words[2], words[3], 0x40), 0x5410);
}

// Needs sm_90.
DEVICE uint32_t round_to_e4m3(const float (&values)[4]) {
  uint32_t word;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, "
      "%3;"
      " mov.b32 %0, {low, high}; }"
      : "=r"(word)
      : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
  return word;
}
