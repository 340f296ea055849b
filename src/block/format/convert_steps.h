/* Pruning and copying block weights, on any device. The items of one step run in any order. */
#pragma once

#include <math.h>

#include "block/format/problems.h"
#include "core/dtype.h"
#include "core/view.h"

/* A step takes a block an item, except MOVE_VALUES, which takes a run of one row. */
typedef enum { SCORE_BLOCKS, MARK_HIGHEST, MARK_NON_ZERO, COPY_MASK, MOVE_VALUES } convert_step;

enum { CONVERT_RUN = 16, SELECT_THREADS = 512 };

typedef struct {
  convert_step step;
  int32_t block;
  int64_t rows, columns;
  thin_tensor from, to;        /* each a dense matrix, or kept blocks of rank 3 */
  thin_tensor from_mask, mask; /* `mask` says what is kept */
  layout_view layout;          /* of `mask`, where kept blocks are involved */
  uint64_t *keys;              /* pruning: one for each block, and then the lowest that is kept */
  int64_t kept;
} block_conversion;

HOST_DEVICE int64_t blocks_in_mask(const block_conversion *c) { return c->mask.shape[0] * c->mask.shape[1]; }

HOST_DEVICE uint8_t *mask_cell(const thin_tensor *mask, int64_t number) {
  return (uint8_t *)mask->data + matrix_offset(mask, number / mask->shape[1], number % mask->shape[1]);
}

/* Squares are exact in fp64, so every device finds the same sum. It may stop at the first row with a
 * non-zero. */
HOST_DEVICE double sum_of_squares(const block_conversion *c, int64_t number, bool stops_early) {
  const int64_t top = number / c->mask.shape[1] * c->block, left = number % c->mask.shape[1] * c->block;
  double sum = 0;
  for (int64_t row = top; row < smaller(top + c->block, c->rows) && !(stops_early && sum != 0); row++) {
    for (int64_t column = left; column < smaller(left + c->block, c->columns); column++) {
      double value = load_float(c->from.data, c->from.dtype, matrix_offset(&c->from, row, column));
      sum += value * value;
    }
  }
  return sum;
}

/* The block's norm, and below it what breaks ties for the earlier block. So no two keys are equal. */
HOST_DEVICE uint64_t key_of_block(const block_conversion *c, int64_t number) {
  float norm = (float)(sqrt(sum_of_squares(c, number, false)) / MAX_BLOCK);
  uint32_t bits = norm >= 0 ? float_to_bits(norm) : 0x7FFFFFFF;
  return (uint64_t)bits << 32 | (uint32_t)~number;
}

/* Among every `stride`-th key from `first`. The lowest key that is kept is found bit by bit with this. */
HOST_DEVICE int count_keys_from(const block_conversion *c, uint64_t lowest, int first, int stride) {
  int count = 0;
  for (int64_t at = first; at < blocks_in_mask(c); at += stride) count += c->keys[at] >= lowest;
  return count;
}

HOST_DEVICE int64_t runs_along(const block_conversion *c) {
  return c->mask.shape[1] * c->block / CONVERT_RUN;
}

HOST_DEVICE int64_t offset_of_run(const block_conversion *c, const thin_tensor *tensor, int64_t row,
                                  int64_t column) {
  if (tensor->rank == 2) return matrix_offset(tensor, row, column);
  return find_slot(&c->layout, 0, 0, (int)(row / c->block), (int)(column / c->block)) * tensor->strides[0] +
         row % c->block * tensor->strides[1] + column % c->block * tensor->strides[2];
}

/* Whatever is not kept, or lies past the weight's edge, is zero wherever `to` has a place for it. */
HOST_DEVICE void move_run(const block_conversion *c, int64_t item) {
  const int64_t row = item / runs_along(c), column = item % runs_along(c) * CONVERT_RUN;
  const bool is_kept = *mask_cell(&c->mask, row / c->block * c->mask.shape[1] + column / c->block);
  const int64_t inside = row < c->rows ? smaller(CONVERT_RUN, c->columns - column) : 0,
                real = is_kept ? inside : 0;
  const int64_t places = c->to.rank == 2 ? inside : is_kept ? CONVERT_RUN : 0;
  if (places <= 0) return;
  int64_t from = real > 0 ? offset_of_run(c, &c->from, row, column) : 0,
          to = offset_of_run(c, &c->to, row, column);
  for (int at = 0; at < places;
       at++, from += c->from.strides[c->from.rank - 1], to += c->to.strides[c->to.rank - 1]) {
    if (c->to.dtype == THIN_F32) {
      ((uint32_t *)c->to.data)[to] = at < real ? ((const uint32_t *)c->from.data)[from] : 0;
    } else {
      ((uint16_t *)c->to.data)[to] = at < real ? ((const uint16_t *)c->from.data)[from] : 0;
    }
  }
}

HOST_DEVICE int64_t convert_items(const block_conversion *c) {
  return c->step == MOVE_VALUES ? c->mask.shape[0] * c->block * runs_along(c) : blocks_in_mask(c);
}

HOST_DEVICE void run_convert_step(const block_conversion *c, int64_t item) {
  switch (c->step) {
    case SCORE_BLOCKS: c->keys[item] = key_of_block(c, item); break;
    case MARK_HIGHEST: *mask_cell(&c->mask, item) = c->keys[item] >= c->keys[blocks_in_mask(c)]; break;
    case MARK_NON_ZERO: *mask_cell(&c->mask, item) = sum_of_squares(c, item, true) != 0; break;
    case COPY_MASK: *mask_cell(&c->mask, item) = *mask_cell(&c->from_mask, item) != 0; break;
    case MOVE_VALUES: move_run(c, item); break;
  }
}
