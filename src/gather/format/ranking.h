/* How values meet a threshold and each other, the same on every device. */
#pragma once

#include <string.h>

#include "core/common.h"

/* NaN passes, so that it is never hidden. */
HOST_DEVICE float masked(float value, float threshold) {
  return value <= threshold && value >= -threshold ? 0 : value;
}

/* Top-k finds the k-th highest key one digit at a time, from the highest digit. */
enum { DIGIT_BITS = 8, DIGIT_VALUES = 1 << DIGIT_BITS, KEY_BITS = 32 };

/* An integer that orders as the score does. It is never zero, NaN is highest, and the two zeros are equal. */
HOST_DEVICE uint32_t score_key(float score, bool is_signed) {
  const uint32_t sign = 0x80000000U, infinity = 0x7F800000U;
  uint32_t bits;
  memcpy(&bits, &score, sizeof bits);
  uint32_t magnitude = bits & ~sign;
  if (magnitude > infinity) return UINT32_MAX;
  return is_signed && (bits & sign) ? sign - magnitude : sign + magnitude;
}
