/* Number types, and scalar conversions between them and fp32. */
#pragma once

#include <string.h>

#include "core/common.h"
#include "thinmat.h"

/* Sets of types, as bit masks. */
#define DTYPE_BIT(dtype) (1U << (dtype))
enum {
  DTYPES_16_BIT = DTYPE_BIT(THIN_F16) | DTYPE_BIT(THIN_BF16),
  DTYPES_FLOAT = DTYPES_16_BIT | DTYPE_BIT(THIN_F32),
  DTYPES_8_BIT = DTYPE_BIT(THIN_I8) | DTYPE_BIT(THIN_F8_E4M3),
  DTYPES_INDEX = DTYPE_BIT(THIN_I32) | DTYPE_BIT(THIN_I64),
};

/* Zero for a value that is no tensor's type. */
int dtype_bytes(thin_dtype dtype);
const char *dtype_name(thin_dtype dtype);

HOST_DEVICE uint32_t float_to_bits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

HOST_DEVICE float bits_to_float(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

HOST_DEVICE float bf16_to_float(uint16_t bits) { return bits_to_float((uint32_t)bits << 16); }

HOST_DEVICE uint16_t float_to_bf16(float value) {
  uint32_t bits = float_to_bits(value);
  if ((bits & 0x7FFFFFFF) > 0x7F800000) return (uint16_t)(bits >> 16 | 0x40); /* rounding could lose a NaN */
  return (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

HOST_DEVICE float f16_to_float(uint16_t bits) {
  uint32_t sign = (uint32_t)(bits & 0x8000) << 16, magnitude = bits & 0x7FFFU;
  if (magnitude < 0x400) return bits_to_float(sign | float_to_bits((float)magnitude * 0x1p-24F));
  uint32_t exponent_shift = magnitude >= 0x7C00 ? 255 - 31 : 127 - 15;
  return bits_to_float(sign | ((magnitude << 13) + (exponent_shift << 23)));
}

HOST_DEVICE uint16_t float_to_f16(float value) {
  uint32_t bits = float_to_bits(value), sign = bits >> 16 & 0x8000, magnitude = bits & 0x7FFFFFFF;
  if (magnitude > 0x7F800000) return (uint16_t)(sign | 0x7E00);
  if (magnitude >= float_to_bits(65520.0F)) return (uint16_t)(sign | 0x7C00);
  if (magnitude < float_to_bits(0x1p-14F)) {
    /* Adding 0.5 leaves a unit in the last place of 2^-24, so the FPU rounds the subnormal for us. */
    return (uint16_t)(sign | (float_to_bits(bits_to_float(magnitude) + 0.5F) - float_to_bits(0.5F)));
  }
  return (uint16_t)(sign | (magnitude - ((127U - 15) << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13);
}

/* Element `at` of an array of one of DTYPES_FLOAT. */
HOST_DEVICE float load_float(const void *data, thin_dtype dtype, int64_t at) {
  if (dtype == THIN_F32) return ((const float *)data)[at];
  uint16_t bits = ((const uint16_t *)data)[at];
  return dtype == THIN_F16 ? f16_to_float(bits) : bf16_to_float(bits);
}

/* Rounds to nearest, ties to even. */
HOST_DEVICE void store_float(void *data, thin_dtype dtype, int64_t at, float value) {
  if (dtype == THIN_F32) {
    ((float *)data)[at] = value;
  } else {
    ((uint16_t *)data)[at] = dtype == THIN_F16 ? float_to_f16(value) : float_to_bf16(value);
  }
}

/* Element `at` of an array of one of DTYPES_INDEX. */
HOST_DEVICE int64_t load_index(const void *data, thin_dtype dtype, int64_t at) {
  return dtype == THIN_I32 ? ((const int32_t *)data)[at] : ((const int64_t *)data)[at];
}

HOST_DEVICE void store_index(void *data, thin_dtype dtype, int64_t at, int64_t value) {
  if (dtype == THIN_I32) {
    ((int32_t *)data)[at] = (int32_t)value;
  } else {
    ((int64_t *)data)[at] = value;
  }
}
