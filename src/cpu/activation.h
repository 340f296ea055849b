/* Activations on vectors. NaN stays NaN. */
#pragma once

#include <math.h>

#include "core/activation_constants.h"
#include "cpu/vector.h"

/* e^x to about one unit in the last place; 0 below -87, and infinity above 88. */
static inline vec vec_exp(vec x) {
  const float rounder = 0x1.8p23F; /* adding it leaves the nearest integer in the low bits */
  vec shifted = x * 1.44269504F + rounder, power = shifted - rounder;
  vec rest = x - power * 0.693359375F + power * 2.12194440e-4F; /* ln 2, in two parts */
  vec series = vec_splat(1.0F / 5040);
  static const float terms[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
  UNROLL for (size_t term = 0; term < COUNT_OF(terms); term++) series =
      vec_fma(series, rest, vec_splat(terms[term]));
  vec result = series * (vec)(((uvec)shifted + 127) << 23);
  return vec_select(x < -87.0F, vec_splat(0), vec_select(x > 88.0F, vec_splat(INFINITY), result));
}

static inline vec vec_gelu(vec x) {
  vec t = 1.0F / (1.0F + GELU_SCALE * vec_select(x < 0.0F, -x, x));
  vec tail = GELU_POLYNOMIAL(t) * vec_exp(-0.5F * x * x);
  return x * vec_select(x < 0.0F, tail, 1.0F - tail);
}

static inline vec vec_activate(vec x, thin_activation activation) {
  vec positive = vec_select(x < 0.0F, vec_splat(0), x);
  switch (activation) {
    case THIN_IDENTITY: break;
    case THIN_RELU: return positive;
    case THIN_GELU: return vec_gelu(x);
    case THIN_GELU_TANH: return x / (1.0F + vec_exp(-GELU_TANH_ARGUMENT(x)));
    case THIN_SILU: return x / (1.0F + vec_exp(-x));
    case THIN_SQUARED_RELU: return positive * positive;
  }
  return x;
}

static inline float activate(float x, thin_activation activation) {
  return vec_activate(vec_splat(x), activation)[0];
}
