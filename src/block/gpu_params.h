/* What the GPU's product kernels are given. A tile is one line's block of i by `width` of j. */
#pragma once

#include "block/problems.h"
#include "cuda/tensor_map_type.h"

/* Which index of a tensor is contiguous, in aligned runs. */
typedef enum { SCATTERED, ALONG_FIRST, ALONG_SECOND } run_direction;

typedef struct {
  block_product product;
  run_direction own_runs, other_runs, out_runs;
  int32_t width;
  int32_t parts; /* tasks for each line */
  int32_t band;  /* for place_in_bands */
  int32_t tasks;
} product_params;

enum { SM80_WIDTH = 128, SM80_THREADS = 128, SM80_STAGES = 4, FP32_DEPTH = 16, FP32_PADDING = 2 };

#define SM80_DEPTH(block) ((block) == 16 ? 16 : 32)

/* Rows are padded by 16 bytes against bank conflicts. This fits either direction. */
#define SM80_PANEL_BYTES(width, depth) (2 * (width) * (depth) + 16 * ((width) > (depth) ? (width) : (depth)))
#define SM80_STAGE_BYTES(block) \
  (SM80_PANEL_BYTES(SM80_WIDTH, SM80_DEPTH(block)) + SM80_PANEL_BYTES(block, SM80_DEPTH(block)))
#define FP32_SHARED_BYTES(block) (4 * FP32_DEPTH * (SM80_WIDTH + (block) + 2 * FP32_PADDING))

enum { DECODE_ROWS = 16, DECODE_TOKENS = 8, DECODE_WARPS = 8 };

/* Each consumer warpgroup takes CONSUMER_WIDTH of the tile. */
enum { CONSUMER_WIDTH = 128, BLOCK_LOADERS = 2, MAX_BOX_ROW = 64 };

#define BLOCK_SM90_THREADS(width) ((width) / CONSUMER_WIDTH * 128 + BLOCK_LOADERS * 32)
#define BLOCK_SM90_RESIDENTS(block) \
  ((block) <= 32 ? 2 : 1) /* of the widest tile on an SM, as registers allow */

typedef struct {
  tensor_map own_map, other_map;
  product_params common;
  int32_t stages;
} sm90_product_params;
