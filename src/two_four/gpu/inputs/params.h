/* What the GPU kernels for 2:4 inputs and their launch code share. */
#pragma once

#include "thinmat.h"
#include "two_four/format/convert.h"

/* ---- Packing (pack.cuh) ---- */

typedef struct {
  const uint16_t *x, *gate; /* rows of whole, aligned 16-byte pieces. The gate may be null. */
  int64_t x_stride, gate_stride;
  const float *importance; /* may be null */
  int64_t importance_stride;
  bool importance_is_aligned; /* it too can be read in such pieces */
  thin_activation activation;
  int tokens, columns, steps;
  char *slabs;
  float *scales; /* for fp8 */
} packing_params;

enum {
  QUARTER_ROWS = SLAB_ROWS / 4,
  PACKING_THREADS = 256,
  PACKING_BLOCK_CHUNKS = PACKING_THREADS * 2 / QUARTER_ROWS,

  /* To round its tokens, a block keeps half of each in shared memory: a byte for each column. */
  ROUNDING_TOKENS = 4,
  ROUNDING_MOST_THREADS = 1024,
  ROUNDING_PEAK_BYTES = ROUNDING_MOST_THREADS / 32 * ROUNDING_TOKENS * 4,
  ROUNDING_MOST_COLUMNS = 57344,
};

/* ---- The products. In their terms, "rows" are tokens, and "tokens" are outputs (two_four/inputs.h). ---- */

/* A warp's results leave through shared memory in boxes of 16 tokens by 64 outputs. */
enum { BOX_OUTPUTS = 64, BOX_BYTES = QUARTER_ROWS * BOX_OUTPUTS * 2, BOXES_PER_WARP = 2 };

/* Hopper's tiles: X(tokens, outputs). */
#define INPUT_TILES(X) X(128, 64) X(128, 128) X(128, 256) X(256, 176)
#define FP8_INPUT_TILES(X) X(128, 128) X(128, 256) X(256, 176)
#define PROMOTED_INPUT_TILES(X) X(128, 128)

enum { SM80_INPUT_TILE = 128, SM80_INPUT_STAGES = 3, SM80_INPUT_THREADS = 128 };
