/* Division by a number that the host knows. A GPU has no instruction to divide, and a few divisions in a row
 * delay a kernel's first load by half a microsecond. This takes a multiplication and a shift. */
#pragma once

#include "core/common.h"

typedef struct {
  int value, shift;
  uint32_t reciprocal; /* 2^shift / value, rounded up */
} divisor;

HOST_DEVICE divisor divisor_of(int value) {
  divisor made = {value, 31, 0};
  while (INT64_C(1) << (made.shift - 31) < value) made.shift++;
  made.reciprocal = (uint32_t)divide_up(INT64_C(1) << made.shift, value);
  return made;
}

/* Exact for every int that is not negative. */
HOST_DEVICE int quotient(int number, divisor by) {
  return (int)((uint64_t)(uint32_t)number * by.reciprocal >> by.shift);
}

HOST_DEVICE int remainder_of(int number, divisor by) { return number - quotient(number, by) * by.value; }
