/* 8-bit tensors for tests, made and read without the library's conversions. */
#pragma once

#include "weights.h"

static const thin_dtype value_dtypes[] = {THIN_I8, THIN_F8_E4M3};

static inline double value_of(uint8_t bits, thin_dtype dtype) {
  if (dtype == THIN_I8) return (int8_t)bits;
  int exponent = bits >> 3 & 15, fraction = bits & 7;
  double size = exponent ? (8 + fraction) * (1 << exponent) / 1024.0 : fraction / 512.0;
  if ((bits & 0x7F) == 0x7F) size = NAN;
  return bits & 0x80 ? -size : size;
}

/* Any finite value, -128 and fp8's 0x80 among them. */
static inline uint8_t random_byte(thin_dtype dtype) {
  uint8_t bits = (uint8_t)random_bits(&seed);
  return dtype == THIN_F8_E4M3 && (bits & 0x7F) == 0x7F ? 0x80 : bits;
}

/* 2:4. Row 2 of every seven is all zero, and half of fp8's zeros are 0x80. */
static inline test_tensor random_values(thin_dtype dtype, int64_t rows, int64_t columns, arrangement layout) {
  test_tensor values = make_matrix(dtype, rows, columns, layout);
  unsigned mask = 0;
  for (int64_t at = 0; at < values.count; at++) {
    mask = next_two_four_mask(mask, at % columns);
    uint8_t zero = dtype == THIN_F8_E4M3 && at % 2 ? 0x80 : 0;
    *byte_at(&values, at) = mask & 1 && at / columns % 7 != 2 ? random_byte(dtype) : zero;
  }
  upload(&values);
  draw_broadcast(&values, 1);
  return values;
}

/* Near `typical`, except that every third is 10^5 times smaller. */
static inline test_tensor random_scales(int64_t count, float typical, arrangement layout) {
  test_tensor scale = make_vector(THIN_F32, count, layout);
  for (int64_t at = 0; at < count; at++) {
    set(&scale, at, typical * (1 + (float)random_below(&seed, 1000) / 1000) * (at % 3 == 1 ? 1e-5F : 1));
  }
  upload(&scale);
  draw_broadcast(&scale, 1);
  return scale;
}

static inline thin_packed pack_quantized(const test_tensor *values, const test_tensor *scale,
                                         thin_dtype dtype, bool quantizes_x) {
  thin_packed packed = {
      .size = sizeof packed, .pattern = THIN_2_4, .dtype = dtype, .quantizes_x = quantizes_x};
  CHECK_OK(PACK_WITH(thin_pack_quantized, &packed, &values->view, &scale->view));
  return packed;
}

/* Whether the device multiplies two operands of this type. */
static inline bool has_products_of(thin_dtype dtype) {
  return dtype == THIN_I8 || !on_gpu() || context_runs(context, TARGET_SM90);
}

/* The value nearest to `wanted`, by search. Of two as near, the one whose last bit is zero. */
static inline double nearest_value(double wanted, thin_dtype dtype) {
  int low = 0, high = dtype == THIN_I8 ? 127 : 126;
  while (high - low > 1) {
    int middle = (low + high) / 2;
    *(value_of((uint8_t)middle, dtype) <= fabs(wanted) ? &low : &high) = middle;
  }
  double below = value_of((uint8_t)low, dtype), above = value_of((uint8_t)high, dtype),
         excess = 2 * fabs(wanted) - below - above;
  return copysign(excess > 0 || (excess == 0 && low % 2) ? above : below, wanted);
}

/* What thin_quantize promises for a finite row, in place. Gives the scale. */
static inline float quantize_row(double *row, int64_t columns, thin_dtype dtype) {
  float limit = dtype == THIN_I8 ? 127 : 448, largest = 0;
  for (int64_t at = 0; at < columns; at++) largest = fmaxf(largest, (float)fabs(row[at]));
  if (largest == 0) return 1;
  largest = fmaxf(largest, 0x1p-100F);
  for (int64_t at = 0; at < columns; at++) row[at] = nearest_value((float)row[at] * (limit / largest), dtype);
  return largest / limit;
}
