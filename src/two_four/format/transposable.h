/* Choosing a transposable 2:4 mask for a 4x4 tile. The CPU and the GPU run this same code.
 *
 * The choice is greedy: visit the cells from the largest magnitude down, and keep each one whose row and
 * column both have room. It only compares, so no scale is too large or too small for it. And since non-zeros
 * come first, a tile that already has the pattern keeps them all. A search over the 90 masks of eight cells
 * would not: some valid tiles of seven non-zeros fit none of them.
 *
 * A mask has bit 4 * row + column set for a kept cell. A line is a row or a column, and keeps one cell or
 * two. */
#pragma once

#include "core/common.h"

enum { TILE = 4, TILE_CELLS = TILE * TILE };

/* A key is, from the top: 15 bits of magnitude, a bit for the cell's row, one for its column, and its number.
 * Earlier lines have higher bits, so they win ties, and the mask of a transpose is the transposed mask. */
enum { KEY_LINES = 0xFF00, KEY_CELL = 31 };

/* `bits` has a 16-bit float in its low half. Without the sign, those sort as magnitudes do, with NaN on top.
 */
HOST_DEVICE uint32_t key_of(uint32_t bits, int cell) {
  return (bits << 17) + (0x8000U >> cell / TILE | 0x800U >> cell % TILE | (uint32_t)cell);
}

/* `one` is 1. Where the compiler cannot see that, the smaller key comes from multiply-adds, and a GPU runs
 * those beside the comparisons that otherwise bound its speed. */
HOST_DEVICE void put_larger_first(uint32_t *keys, int first, int second, uint32_t one) {
  uint32_t a = keys[first], b = keys[second];
  keys[first] = a > b ? a : b;
  keys[second] = (a * one + b) + keys[first] * -one;
}

/* The shortest sorting network known for 16 inputs, a layer to a line. */
HOST_DEVICE void sort_keys(uint32_t *keys, uint32_t one) {
#define S(first, second) put_larger_first(keys, first, second, one)
  S(0, 13), S(1, 12), S(2, 15), S(3, 14), S(4, 8), S(5, 6), S(7, 11), S(9, 10);
  S(0, 5), S(1, 7), S(2, 9), S(3, 4), S(6, 13), S(8, 14), S(10, 15), S(11, 12);
  S(0, 1), S(2, 3), S(4, 5), S(6, 8), S(7, 9), S(10, 11), S(12, 13), S(14, 15);
  S(0, 2), S(1, 3), S(4, 10), S(5, 11), S(6, 7), S(8, 9), S(12, 14), S(13, 15);
  S(1, 2), S(3, 12), S(4, 6), S(5, 7), S(8, 10), S(9, 11), S(13, 14);
  S(1, 4), S(2, 6), S(5, 8), S(7, 10), S(9, 13), S(11, 14);
  S(2, 4), S(3, 6), S(9, 12), S(11, 13);
  S(3, 5), S(6, 8), S(7, 9), S(10, 12);
  S(3, 4), S(5, 6), S(7, 8), S(9, 10), S(11, 12);
  S(6, 7), S(8, 9);
#undef S
}

/* The ordinary 2:4 mask, for a matrix whose transpose is not needed. Seen from the transpose, it is by
 * columns. */
typedef enum { TRANSPOSABLE, BY_ROWS, BY_COLUMNS } mask_kind;

HOST_DEVICE uint32_t mask_by_lines(const uint32_t *keys, mask_kind kind) {
  const int along = kind == BY_ROWS ? 1 : TILE, across = TILE / along;
  uint32_t mask = 0;
  UNROLL for (int line = 0; line < TILE; line++) {
    uint32_t own[TILE];
    UNROLL for (int at = 0; at < TILE; at++) own[at] = keys[line * across + at * along];
    put_larger_first(own, 0, 1, 1), put_larger_first(own, 2, 3, 1);
    put_larger_first(own, 0, 3, 1), put_larger_first(own, 1, 2, 1);
    mask += (1U << (own[0] & KEY_CELL)) + (1U << (own[1] & KEY_CELL));
  }
  return mask;
}

/* Reorders the keys. */
HOST_DEVICE uint32_t greedy_mask(uint32_t *keys, uint32_t one) {
  sort_keys(keys, one);
  uint32_t mask = 0, used = 0, full = 0; /* the last two are sets of lines, placed as in a key */
  UNROLL for (int at = 0; at < TILE_CELLS; at++) {
    if (at >= 2 && keys[at] & full) continue;
    full |= used & keys[at];
    used |= keys[at] & KEY_LINES;
    mask += 1U << (keys[at] & KEY_CELL);
  }
  return mask;
}

/* A line's four bits of a mask. */
HOST_DEVICE uint32_t row_of_mask(uint32_t mask, int row) { return mask >> TILE * row & 15; }

HOST_DEVICE uint32_t column_of_mask(uint32_t mask, int column) {
  return (mask & 0x1111U << column) * (0x12480000U >> column) >> 28; /* the product gathers them at the top */
}

/* The two indices that a kernel form holds for a line. A lone cell gets a partner, whose value must be
 * zero. */
HOST_DEVICE uint32_t nibble_of_line(uint32_t line) {
  return (uint32_t)(UINT64_C(0xE0DCC09884440) >> 4 * line & 15);
}
