/* What the GPU linear kernels and their launch code share: parameters, tile lists and shared-memory sizes.
 *
 * Only a product's first operand can be sparse, so the kernels compute transpose(y) = weight * transpose(x).
 * "Rows" are the weight's, and a step is one slab along K. */
#pragma once

#include "thinmat.h"
#include "two_four/format/form.h"

/* How a pair of W8 values becomes a pair of 16-bit numbers, without a branch on either type. Each half of a
 * word takes a byte with its sign extended, and the word becomes (word * shift & keep | set) * times + plus,
 * the last two in 16-bit arithmetic. That is exactly the two values over `unit`.
 *
 * A pair of W4 values needs no shift, and its unit is one. */
typedef struct {
  uint32_t shift, keep, set, times, plus;
  float unit;
} widening;

/* One weight of a product. parts.cuh says how their rows are numbered together. */
typedef struct {
  const char *weight;
  const float *scale; /* if it is 8-bit */
  const uint16_t *bias;
  int64_t bias_stride;
  int first_row, rows;                      /* a part that is not there starts past every row */
  int64_t expert_bytes, expert_bias_stride; /* in a stack, from one expert to the next */
} part_params;

typedef struct {
  part_params parts[THIN_MAX_PARTS];
  const uint16_t *x; /* rows of whole, aligned 16-byte pieces */
  uint16_t *y;
  int64_t x_token_stride;
  int64_t y_token_stride, y_row_stride;
  int tokens, rows, y_columns, x_columns; /* the rows of all parts */
  int steps;
  thin_activation activation;
  bool is_gated, has_bias;
  bool y_is_aligned; /* it too has rows of whole, aligned 16-byte pieces */

  /* For 8-bit weights. An 8-bit x counts as a 16-bit one of half the columns, so it loads in the same way. */
  bool is_bf16;
  const float *x_scale;
  int64_t x_scale_stride;
  widening widen;

  /* For int4 weights: the bytes of a quarter, and where in it the scales for each 32 columns are. */
  int quarter_bytes, scales_at[4];
} linear_params;

/* One token's share of a step is a tile of this many bytes, or two of them for a W4 slab. */
enum { X_STEP_BYTES = 2 * SLAB_COLUMNS };
#define X_TILES_OF(form) ((form) == FORM_W4_SLABS ? 2 : 1)

/* Partial sums pass through shared memory as [token][row]. The padding spreads a fragment over all banks. */
HOST_DEVICE int partial_bytes(int rows, int tokens) { return tokens * (rows + 4) * (int)sizeof(float); }

/* ---- Decode kernels: X(rows, tokens, warps, steps in flight for each warp) ---- */
#define SM80_DECODE_TILES(X) X(16, 8, 8, 4) X(32, 8, 8, 2) X(32, 16, 8, 2) X(64, 32, 8, 1)
#define SM90_DECODE_TILES(X) X(16, 8, 16, 2) X(32, 8, 16, 2) X(32, 8, 8, 3)

/* ---- sm_80 tiles: X(rows, tokens, tokens for each warp, stages). A warp has one slab's rows. ---- */
#define SM80_TILES(X) X(64, 64, 16, 6) X(128, 128, 64, 3)
#define SM80_8_BIT_TILES(X) X(128, 64, 32, 4)
#define SM80_W4_TILES(X) X(128, 64, 32, 3)

HOST_DEVICE int stage_bytes(packed_form form, int rows, int tokens) {
  return rows / SLAB_ROWS * SLAB_BYTES_OF(form) + tokens * X_TILES_OF(form) * X_STEP_BYTES;
}
