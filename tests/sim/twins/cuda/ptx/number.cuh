#pragma once

#include <cmath>

#include "core/dtype.h"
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
