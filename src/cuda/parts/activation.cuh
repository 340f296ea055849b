// Activations on values in registers. NaN stays NaN.
#pragma once

#include "core/activation_constants.h"
#include "cuda/ptx/all.cuh"
#include "thinmat.h"

constexpr float LOG2_E = 1.44269504F;

DEVICE float sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(-LOG2_E * x)); }

DEVICE float gelu(float x) {
  float t = fast_reciprocal(1 + GELU_SCALE * (x < 0 ? -x : x));
  float tail = GELU_POLYNOMIAL(t) * fast_exp2(-0.5F * LOG2_E * x * x);
  return x * (x < 0 ? tail : 1 - tail);
}

// The branches lie outside the loops, so a layer pays only for its own activation.
template <int COUNT>
DEVICE void activate(float (&values)[COUNT], thin_activation activation) {
  if (activation == THIN_IDENTITY) return;
  if (activation == THIN_GELU) {
    UNROLL for (float &x : values) x = gelu(x);
  } else if (activation == THIN_GELU_TANH || activation == THIN_SILU) {
    UNROLL for (float &x : values) x *= sigmoid(activation == THIN_SILU ? x : GELU_TANH_ARGUMENT(x));
  } else {
    UNROLL for (float &x : values) x = x < 0 ? 0 : x * (activation == THIN_RELU ? 1 : x);
  }
}
