// Conversions and fast arithmetic.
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
