/* Scalar conversions for int8 and fp8, and how a row is scaled to them. The CPU and the GPU run this same
 * code, so they agree bit for bit. */
#pragma once

#include <math.h>

#include "core/dtype.h"

enum { E4M3_NAN = 0x7F, E4M3_LIMIT = 448, INT8_LIMIT = 127 };

HOST_DEVICE float e4m3_to_float(uint8_t bits) {
  if ((bits & 0x7F) == E4M3_NAN) return NAN;
  return 256 * f16_to_float((uint16_t)((bits & 0x80) << 8 | (bits & 0x7F) << 7));
}

/* To nearest, ties to even. Larger magnitudes become 448. */
HOST_DEVICE uint8_t float_to_e4m3(float value) {
  uint32_t sign = float_to_bits(value) >> 24 & 0x80, magnitude = float_to_bits(value) & 0x7FFFFFFF;
  if (magnitude > 0x7F800000) return E4M3_NAN;
  if (magnitude >= float_to_bits(E4M3_LIMIT)) return (uint8_t)(sign | 0x7E);
  if (magnitude < float_to_bits(0x1p-6F)) return (uint8_t)(sign | (uint32_t)rintf(fabsf(value) * 0x1p9F));
  return (uint8_t)(sign | (magnitude - ((127U - 7) << 23) + 0x7FFFF + (magnitude >> 20 & 1)) >> 20);
}

/* `dtype` is one of DTYPES_8_BIT. */
HOST_DEVICE float byte_to_float(uint8_t bits, thin_dtype dtype) {
  return dtype == THIN_I8 ? (float)(int8_t)bits : e4m3_to_float(bits);
}

/* The value must lie in the type's range. */
HOST_DEVICE uint8_t float_to_byte(float value, thin_dtype dtype) {
  return dtype == THIN_I8 ? (uint8_t)(int)rintf(value) : float_to_e4m3(value);
}

/* Bit patterns without their sign sort as magnitudes do, with Inf and NaN on top. */
HOST_DEVICE uint32_t magnitude_bits(float value) { return float_to_bits(value) & 0x7FFFFFFF; }

typedef struct {
  float scale;
  float inverse; /* zero for a row that is not finite, whose values are all zero */
} row_scaling;

/* `largest` is the greatest magnitude_bits of a row. */
HOST_DEVICE row_scaling scaling_for(uint32_t largest, thin_dtype dtype) {
  float limit = dtype == THIN_I8 ? INT8_LIMIT : E4M3_LIMIT;
  float size = largest == 0 ? limit : fmaxf(bits_to_float(largest), 0x1p-100F);
  row_scaling finite = {size / limit, limit / size}, spoilt = {NAN, 0};
  return largest < 0x7F800000 ? finite : spoilt;
}

HOST_DEVICE float scaled_for_rounding(float value, row_scaling row) {
  return row.inverse == 0 ? 0 : value * row.inverse;
}
