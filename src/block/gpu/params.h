/* What the GPU's product kernels are given. A tile is one line's block of i by `width` of j. */
#pragma once

#include "block/format/problems.h"
#include "cuda/ptx/tensor_map.h"

/* Which index of a tensor is contiguous, in aligned runs. */
typedef enum { SCATTERED, ALONG_FIRST, ALONG_SECOND } run_direction;

typedef struct {
  block_product product;
  run_direction own_runs, other_runs, out_runs;
  int32_t width;
  int32_t ranks; /* of a head: its lines, or the groups of them that tasks take */
  int32_t parts; /* tasks for each rank */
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

enum { DECODE_ROWS = 16, DECODE_TOKENS = 8, DECODE_MAX_WARPS = 8 };

/* On Hopper, each consumer warpgroup takes CONSUMER_WIDTH of the tile. */
enum { CONSUMER_WIDTH = 128, MAX_BOX_ROW = 64, STORE_BUFFER_BYTES = 64 * 128, LINE_PRODUCERS = 2 };

#define STORE_BUFFERS(height) ((height) > 64 ? 2 : 1) /* of each consumer */
#define LINE_THREADS(width) ((width) / CONSUMER_WIDTH * 128 + LINE_PRODUCERS * 32)

/* How many of the widest tile an SM has registers for. */
#define LINE_RESIDENTS(block) ((block) <= 32 ? 2 : 1)

/* Patches have the same stages as sweeps. */
enum {
  SWEEP_HEIGHT = 128,
  SWEEP_WIDTH = 256,
  SWEEP_DEPTH = 64,
  SWEEP_STAGES = 4,
  SWEEP_PEERS = 2,
  SWEEP_STAGE_BYTES = 2 * SWEEP_DEPTH * (SWEEP_WIDTH + SWEEP_HEIGHT),
  SWEEP_EXTRA_BYTES = 2048, /* for barriers, and what the producers tell the consumers */
  SWEEP_PRODUCERS = 4,
  SWEEP_THREADS = SWEEP_WIDTH / CONSUMER_WIDTH * 128 + SWEEP_PRODUCERS * 32,
  PATCH_THREADS = SWEEP_WIDTH / CONSUMER_WIDTH * 128 + 32,
};

typedef struct {
  tensor_map own_map, other_map, other_tail_map, out_map;
  product_params common;
  int32_t stages, peers;
  bool out_is_mapped;
} sm90_product_params;
