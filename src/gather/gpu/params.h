/* What the GPU kernels of this family take, and the tiles that they are built for. */
#pragma once

#include "core/common.h"
#include "thinmat.h"

/* Strides count elements. The data of an absent operand is null. */
typedef struct {
  void *data;
  int64_t row_stride, column_stride;
} matrix_params;

typedef struct {
  void *data;
  int64_t stride;
} vector_params;

typedef struct {
  vector_params indices;
  void *count;
  int length, neurons;
  bool wide_indices, wide_count; /* int64 */
} list_params;

typedef struct {
  matrix_params x, y, weight, up;
  vector_params bias, up_bias;
  list_params list;
  int tokens, hidden;
  thin_activation activation;
  float threshold;
  bool gated, gate_first;
} project_params;

typedef struct {
  matrix_params x, y, weight;
  vector_params bias;
  list_params list;
  int tokens, hidden;
  int across; /* warps side by side in a block: a power of two */
  int split;  /* blocks of a cluster, which share out the list */
  thin_activation activation;
  float threshold;
  bool masks_x;
  bool follows_project; /* so the list and the weights were complete before this kernel could start */
  int guessed_rows;     /* that each block prefetches, before it knows which pass */
} combine_params;

typedef struct {
  matrix_params scores;
  list_params list;
  int tokens, cached_keys;
  thin_dtype dtype;
  uint32_t least_key;
  bool is_signed;
} select_params;

enum {
  PIECE_BYTES = 16, /* what a thread loads at once */
  PROJECT_MAX_WARPS = 8,
  COMBINE_WARPS = 8,
  COMBINE_THREADS = 32 * COMBINE_WARPS,
  STEP_ROWS = 16, /* in a step, a warp combines this many rows, SEGMENT_BYTES of each */
  SEGMENT_BYTES = 128,
  MAX_SPLIT = 8,
  TILED_THREADS = COMBINE_THREADS,
  TILED_OUTPUTS = 128,
  TILED_TOKENS = 64,
  TILED_STEP = 64,
  TILED_STAGES = 4,
  TILED_STAGE_BYTES = (TILED_OUTPUTS + TILED_TOKENS) * TILED_STEP * 2,
  TILED_SHARED_BYTES = TILED_STAGES * TILED_STAGE_BYTES + 16,
  SELECT_THREADS = 1024,
  SELECT_SCRATCH_BYTES = 2048,
};

/* A tile of fp32 accumulators, [tokens][rows], padded against bank conflicts. */
HOST_DEVICE int acc_pitch(int rows) { return rows < 16 ? rows : rows + 4; }

/* One tile for each warp, and one for the gates. */
HOST_DEVICE int project_shared_bytes(int rows, int tokens, int warps) {
  return (warps + 1) * tokens * acc_pitch(rows) * 4;
}

/* A combining block stages the list a chunk at a time, and each thread holds this many of its entries. */
#define ENTRIES_PER_THREAD(tokens) ((tokens) <= 4 ? 8 : 32 / (tokens))

/* With room to pad a chunk to whole steps, which also spreads the tokens over the banks. */
#define CHUNK_PITCH(tokens) (ENTRIES_PER_THREAD(tokens) * COMBINE_THREADS + STEP_ROWS)

/* The staged chunk and the warps' accumulators take turns in the same memory. */
HOST_DEVICE int combine_shared_bytes(int tokens, int element_bytes) {
  int staged = 4 * COMBINE_WARPS + CHUNK_PITCH(tokens) * (4 + tokens * element_bytes);
  int acc = COMBINE_WARPS * tokens * acc_pitch(SEGMENT_BYTES / element_bytes) * 4;
  return staged > acc ? staged : acc;
}

/* TILE(arch, types, method, tokens, rows that a block projects, project depth, combine depth, blocks to an
 * SM)
 *
 * `fma` and `mma` load whole aligned pieces, and multiply on the ordinary and the tensor cores. `strided` is
 * `fma` with a load for each element. `tiled` goes through shared memory. A depth is how many steps of loads
 * a warp keeps in flight. */
#define SM90_GATHER_TILES(TILE)        \
  TILE(90, ALL, fma, 1, 2, 2, 2, 2)    \
  TILE(90, SINGLE, fma, 8, 8, 1, 4, 1) \
  TILE(90, HALF, mma, 8, 16, 4, 2, 2)  \
  TILE(90, HALF, mma, 16, 32, 2, 2, 2) \
  TILE(90, HALF, tiled, 64, TILED_OUTPUTS, 0, 0, 2)

#define SM80_GATHER_TILES(TILE)                     \
  TILE(80, ALL, fma, 1, 4, 2, 4, 1)                 \
  TILE(80, HALF, mma, 16, 32, 2, 4, 1)              \
  TILE(80, HALF, tiled, 64, TILED_OUTPUTS, 0, 0, 1) \
  TILE(80, ALL, strided, 4, 4, 1, 1, 1)

#define TYPES_HALF(EACH, ...) EACH(f16, __VA_ARGS__) EACH(bf16, __VA_ARGS__)
#define TYPES_SINGLE(EACH, ...) EACH(f32, __VA_ARGS__)
#define TYPES_ALL(EACH, ...) TYPES_HALF(EACH, __VA_ARGS__) TYPES_SINGLE(EACH, __VA_ARGS__)
