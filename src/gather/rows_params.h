/* What the one-token kernels of sm90_rows.cu take. */
#pragma once

#include "gather/gpu_params.h"

typedef struct {
  vector_params x;
  matrix_params weights[3]; /* those that are read for a neuron: [[gate,] up,] down */
  vector_params biases[2];  /* of all but the last */
  list_params list;
  float *partials; /* [shares][hidden] */
  int matrices, hidden;
  int tile_columns, shares, stages;
  thin_activation activation;
  float threshold;
  bool masks_x;
  int knob;
} rows_params;

typedef struct {
  const float *partials;
  vector_params y, bias;
  int hidden, shares;
  thin_activation activation;
} total_params;

enum {
  ROWS_PIECES = 2, /* of each row, for each consumer thread */
  ROWS_MOST_CONSUMERS = 736,
  ROWS_MOST_STAGES = 64,
  ROWS_SCRATCH_BYTES = 2048, /* before the stages: their barriers, then the warps' dot products */
  TOTAL_THREADS = 256,
  TOTAL_COLUMNS = 32,
  TOTAL_SHARED_BYTES = TOTAL_THREADS / 32 * TOTAL_COLUMNS * 4,
};
