/* Finding the fp8 weights whose sums Hopper's tensor cores would get wrong.
 *
 * They keep 14 bits of a running sum, and cut each product towards zero to fit. With mixed signs those losses
 * cancel. Where a row leans to one sign and x does too, as after a ReLU, they add up. */
#pragma once

#include "two_four/format/convert.h"

/* Over some of a row's values: the sums of their signs and of themselves, and then of the squares of each. */
typedef struct {
  float sums[2], squares[2];
} row_balance;

HOST_DEVICE void add_to_balance(row_balance *balance, const chunk *kept) {
  UNROLL for (int at = 0; at < CHUNK_VALUES; at++) {
    const float value = byte_to_float((uint8_t)kept->values[at], THIN_F8_E4M3);
    const float terms[2] = {(float)((value > 0) - (value < 0)), value};
    UNROLL for (int kind = 0; kind < 2; kind++) {
      balance->sums[kind] += terms[kind];
      balance->squares[kind] += terms[kind] * terms[kind];
    }
  }
}

/* Random signs pass 5.5 standard deviations in one row of ten million. A row with no more terms than one step
 * of the promoting kernel gains nothing from it. */
HOST_DEVICE bool leans(const row_balance *balance) {
  return balance->squares[0] > SLAB_COLUMNS &&
         (balance->sums[0] * balance->sums[0] > 30 * balance->squares[0] ||
          balance->sums[1] * balance->sums[1] > 30 * balance->squares[1]);
}
