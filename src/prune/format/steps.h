/* The steps of pruning that the CPU and the GPU share, so that both choose the same values. */
#pragma once

#include <math.h>

#include "core/dtype.h"
#include "core/view.h"
#include "prune/format/problems.h"

HOST_DEVICE float *float_in(const thin_tensor *matrix, int64_t row, int64_t column) {
  return (float *)matrix->data + matrix_offset(matrix, row, column);
}

/* ---- Scores ---- */

/* Keys order values by score, with NaN highest, and then by lowest index. So no two are equal. */
HOST_DEVICE uint64_t key_of(const ranking *ranks, float value, int64_t column, int64_t index) {
  if (ranks->scales) {
    float scale = ranks->scales[column * ranks->scale_stride];
    value = ranks->divides ? value / scale : value * scale;
  }
  uint64_t score = (uint64_t)smaller(float_to_bits(value) & 0x7FFFFFFF, 0x7F800001);
  return score << 32 | (uint32_t)~index;
}

HOST_DEVICE uint64_t key_at(const ranking *ranks, int64_t row, int64_t column) {
  const thin_tensor *weight = &ranks->weight;
  int64_t index = ranks->segments == 1 ? row * weight->shape[1] + column : column;
  return key_of(ranks, load_float(weight->data, weight->dtype, matrix_offset(weight, row, column)), column,
                index);
}

/* ---- The search for each segment's cutoff: a radix selection, one digit a pass ---- */

HOST_DEVICE cutoff cutoff_so_far(const ranking *ranks, int64_t segment) {
  cutoff start = {0, ranks->removed};
  return ranks->pass == 0 ? start : ranks->cutoffs[segment];
}

HOST_DEVICE int digit_shift(const ranking *ranks) { return 64 - DIGIT_BITS * (ranks->pass + 1); }

HOST_DEVICE int64_t chunk_start(const ranking *ranks, int64_t chunk) {
  return ranks->segment_length * chunk / ranks->chunks;
}

/* This pass's digit of a value's key. It is DIGITS or more if earlier passes have placed the value. */
HOST_DEVICE uint64_t digit_at(const ranking *ranks, cutoff found, int64_t segment, int64_t index) {
  uint32_t columns = (uint32_t)ranks->weight.shape[1];
  uint64_t key = key_at(ranks, segment + (uint32_t)index / columns, (uint32_t)index % columns);
  return (key ^ found.key) >> digit_shift(ranks);
}

/* Adds a digit's counts up, into the segment's first chunk. */
HOST_DEVICE void total_digit(const ranking *ranks, int64_t segment, int digit) {
  uint32_t *counts = ranks->counts + segment * ranks->chunks * DIGITS + digit, total = 0;
  for (int64_t chunk = 0; chunk < ranks->chunks; chunk++) total += counts[chunk * DIGITS];
  *counts = total;
}

HOST_DEVICE cutoff narrowed(const ranking *ranks, cutoff found, int64_t segment) {
  const uint32_t *totals = ranks->counts + segment * ranks->chunks * DIGITS;
  uint64_t digit = 0;
  while (found.left > 0 && totals[digit] <= found.left) found.left -= totals[digit++];
  found.key |= digit << digit_shift(ranks);
  return found;
}

HOST_DEVICE bool passes_cutoff(const ranking *ranks, int64_t row, int64_t column) {
  return key_at(ranks, row, column) >= ranks->cutoffs[ranks->segments == 1 ? 0 : row].key;
}

/* ---- Masks ---- */

/* A piece is what one thread reads before it writes any of it: a group, or one unstructured value. */
HOST_DEVICE int piece_length(const ranking *ranks) { return ranks->group ? ranks->group : 1; }

HOST_DEVICE int64_t pieces_in_row(const ranking *ranks) {
  return divide_up(ranks->weight.shape[1], piece_length(ranks));
}

/* A bit for each of the `kept` highest keys. */
HOST_DEVICE uint64_t highest_keys(const uint64_t *keys, int length, int kept) {
  uint64_t chosen = 0;
  for (int own = 0; own < length; own++) {
    int above = 0;
    for (int other = 0; other < length; other++) above += keys[other] > keys[own];
    chosen |= (uint64_t)(above < kept) << own;
  }
  return chosen;
}

HOST_DEVICE void mask_piece(const mask_problem *p, int64_t row, int64_t piece) {
  const ranking *ranks = &p->ranks;
  int64_t first = piece * piece_length(ranks);
  int length = (int)smaller(piece_length(ranks), ranks->weight.shape[1] - first);
  uint64_t keys[MAX_GROUP];
  for (int at = 0; ranks->group && at < length; at++) keys[at] = key_at(ranks, row, first + at);
  uint64_t chosen = ranks->group ? highest_keys(keys, length, ranks->kept) : passes_cutoff(ranks, row, first);
  for (int at = 0; at < length; at++) {
    int64_t from = matrix_offset(&ranks->weight, row, first + at),
            to = matrix_offset(&p->pruned, row, first + at);
    if (p->pruned.dtype == THIN_F32) {
      ((uint32_t *)p->pruned.data)[to] = chosen >> at & 1 ? ((const uint32_t *)ranks->weight.data)[from] : 0;
    } else {
      ((uint16_t *)p->pruned.data)[to] = chosen >> at & 1 ? ((const uint16_t *)ranks->weight.data)[from] : 0;
    }
  }
}

/* ---- The sweep ---- */

/* Rounds to nearest, ties to even. A value too large for the grid takes its end, and a NaN stays. */
HOST_DEVICE float on_grid(const number_grid *grid, float value) {
  float binade = bits_to_float(float_to_bits(value) & 0x7F800000);
  float step = fmaxf(binade / (float)(1 << grid->mantissa_bits), grid->least_step);
  const float end = grid->largest + (value < 0 ? grid->extra_below : 0);
  return fabsf(value) > end ? copysignf(end, value) : rintf(value / step) * step;
}

/* What becomes of a value when the sweep reaches it. */
HOST_DEVICE float settled(const sweep_problem *p, int64_t row, float value, bool is_kept) {
  if (!is_kept) return 0;
  if (p->grid.largest == 0) return value;
  float scale = p->row_scales ? p->row_scales[row * p->row_scale_stride] : 1;
  return on_grid(&p->grid, value / scale) * scale;
}
