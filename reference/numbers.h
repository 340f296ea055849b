/* Seeded random numbers, and the fp64 rules by which the benchmark and the tests judge a result. */
#pragma once

#include <math.h>

#include "core/common.h"
#include "thinmat.h"

/* SplitMix64. */
static inline uint64_t random_bits(uint64_t *state) {
  uint64_t z = *state += 0x9E3779B97F4A7C15;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
  z = (z ^ z >> 27) * 0x94D049BB133111EB;
  return z ^ z >> 31;
}

static inline int64_t random_below(uint64_t *state, int64_t limit) {
  return (int64_t)(random_bits(state) % (uint64_t)limit);
}

static inline float random_normal(uint64_t *state) {
  uint64_t bits = random_bits(state);
  float radius = sqrtf(-2 * logf(((float)(bits >> 41) + 0.5F) * 0x1p-23F));
  return radius * cosf((float)(bits & 0xFFFFFF) * 0x1p-23F * (float)M_PI);
}

static inline double exact_activation(double x, thin_activation activation) {
  switch (activation) {
    case THIN_IDENTITY: break;
    case THIN_RELU: return x < 0 ? 0 : x;
    case THIN_GELU: return x * erfc(-x / sqrt(2)) / 2;
    case THIN_GELU_TANH: return x * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
    case THIN_SILU: return x / (1 + exp(-x));
    case THIN_SQUARED_RELU: return x < 0 ? 0 : x * x;
  }
  return x;
}

/* The gap between neighbouring numbers of a type, near `value`. */
static inline double unit_in_last_place(double value, thin_dtype dtype) {
  static const int fraction_bits[] = {[THIN_F32] = 23, [THIN_F16] = 10, [THIN_BF16] = 7};
  int exponent;
  frexp(fmax(fabs(value), dtype == THIN_F16 ? 0x1p-14 : 0x1p-126), &exponent);
  return ldexp(1, exponent - 1 - fraction_bits[dtype]);
}

/* How far an fp32 sum may stray, given the sum of its terms' magnitudes. */
static inline double summation_allowance(double magnitude) { return 32 * 0x1p-24 * magnitude; }

/* Hopper's fp8 products keep fewer bits. For terms of mixed signs, they may stray this many times as far. */
enum { FP8_SUM_LOOSENESS = 512 };

static inline double activated_allowance(double sum, double magnitude, thin_activation activation) {
  const double allowance = summation_allowance(magnitude);
  return activation == THIN_SQUARED_RELU ? allowance * (2 * fabs(sum) + allowance) : allowance;
}

static inline double share_of_bound(double got, double expected, double allowance, thin_dtype dtype) {
  if (got == expected || (isnan(got) && isnan(expected))) return 0;
  return fabs(got - expected) / (unit_in_last_place(expected, dtype) + allowance);
}

/* A result's error as a share of what is allowed: ulp(y) + 32 * 2^-24 * sum |w * x|, the second term scaled
 * by the activation's slope. Above 1, or NaN, is wrong. */
static inline double error_share(double got, double sum, double magnitude, thin_activation activation,
                                 thin_dtype dtype) {
  return share_of_bound(got, exact_activation(sum, activation),
                        activated_allowance(sum, magnitude, activation), dtype);
}

/* The same for activation(gate) * up, where each factor's error is scaled by the other factor. */
static inline double gated_error_share(double got, double gate, double gate_magnitude, double up,
                                       double up_magnitude, thin_activation activation, thin_dtype dtype) {
  const double activated = exact_activation(gate, activation),
               up_allowance = summation_allowance(up_magnitude);
  const double allowance = activated_allowance(gate, gate_magnitude, activation) * (fabs(up) + up_allowance) +
                           fabs(activated) * up_allowance;
  return share_of_bound(got, activated * up, allowance, dtype);
}

/* A maximum that keeps NaN. */
static inline double worse(double a, double b) { return a > b || isnan(a) ? a : b; }
