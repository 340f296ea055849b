/* 2:4 linear for many tokens. A vector runs along the tokens, so a kept weight's index only chooses which
 * row of the transposed x to load, and no shuffle is needed. Every multiply-add loads from L1, so x is taken
 * in slices that stay there while a band of rows passes over them. */
#include "two_four/cpu/linear.h"

enum {
  VECTORS = 4,
  WIDTH = VECTORS * LANES,
  TILE_ROWS = VECTOR_REGISTERS / 2 / VECTORS, /* accumulators take half of the registers */
  SLICE_BLOCKS = 16384 / (BLOCK_COLUMNS * WIDTH * sizeof(float)),
  BAND_PANELS = 16,
  AHEAD_BLOCKS = 2,
};

/* A tile reads more rows at once than the processor's own prefetcher follows. */
ALWAYS_INLINE void prefetch_x(const linear_problem *p, int64_t token, int64_t column) {
  if (token >= p->tokens || column >= p->columns) return;
  __builtin_prefetch((const char *)p->x.data + matrix_offset(&p->x, token, column) * dtype_bytes(p->x.dtype),
                     0, 2);
}

/* Inside a block, x is [column][token]. */
static void widen(int64_t begin, int64_t end, void *argument) {
  const tiled_problem *job = argument;
  for (int64_t item = begin; item < end; item++) {
    int64_t tile = item / job->blocks, block = item % job->blocks;
    float *to = x_block(job, tile, block);
    for (int64_t token = 0; token < WIDTH; token += LANES) {
      for (int64_t column = 0; column < BLOCK_COLUMNS; column += LANES) {
        vec square[LANES];
        for (int at = 0; at < LANES; at++) {
          square[at] = load_x(job->problem, tile * WIDTH + token + at, block * BLOCK_COLUMNS + column);
          prefetch_x(job->problem, tile * WIDTH + token + at,
                     (block + AHEAD_BLOCKS) * BLOCK_COLUMNS + column);
        }
        vec_transpose(square);
        UNROLL for (int at = 0; at < LANES; at++) vec_store(to + (column + at) * WIDTH + token, square[at]);
      }
    }
  }
}

/* The layout of an fp32 block. */
typedef struct {
  uint32_t metadata[PANEL_ROWS];
  float values[BLOCK_SLOTS][PANEL_ROWS];
} wide_block;

ALWAYS_INLINE const wide_block *widen_blocks_as(const char *from, thin_dtype dtype, int64_t stride,
                                                int64_t count, wide_block *scratch) {
  for (int64_t block = 0; block < count; block++, from += stride) {
    memcpy(scratch[block].metadata, from, BLOCK_METADATA_BYTES);
    for (int64_t at = 0; at < (int64_t)BLOCK_SLOTS * PANEL_ROWS; at += LANES) {
      vec_store((float *)scratch[block].values + at, load_values(from + BLOCK_METADATA_BYTES, dtype, at));
    }
  }
  return scratch;
}

static const wide_block *widen_blocks(const char *from, thin_dtype dtype, int64_t count,
                                      wide_block *scratch) {
  switch (dtype) {
    case THIN_F16: return widen_blocks_as(from, THIN_F16, block_bytes(2), count, scratch);
    case THIN_BF16: return widen_blocks_as(from, THIN_BF16, block_bytes(2), count, scratch);
    case THIN_I8: return widen_blocks_as(from, THIN_I8, block_bytes(1), count, scratch);
    case THIN_F8_E4M3: return widen_blocks_as(from, THIN_F8_E4M3, block_bytes(1), count, scratch);
    default: return (const wide_block *)from;
  }
}

static const wide_block *widen_int4_blocks(const tiled_problem *job, int64_t panel, int64_t first,
                                           int64_t count, wide_block *scratch) {
  const char *from = job->part.weight + (panel * job->blocks + first) * INT4_BLOCK_BYTES;
  for (int64_t block = 0; block < count; block++, from += INT4_BLOCK_BYTES) {
    memcpy(scratch[block].metadata, from, BLOCK_METADATA_BYTES);
    for (int64_t row = 0; row < PANEL_ROWS; row += LANES) {
      const vec scales = load_int4_scales(job, panel * PANEL_ROWS + row, first + block);
      UNROLL for (int slot = 0; slot < BLOCK_SLOTS; slot++) {
        const uvec words = (uvec)vec_load(from + (1L + slot / 8) * BLOCK_METADATA_BYTES + 4 * row);
        vec_store(scratch[block].values[slot] + row, vec_from_nibble(words, slot % 8) * scales);
      }
    }
  }
  return scratch;
}

/* Adds a slice's products to TILE_ROWS rows of accumulators, and meanwhile fetches a share of the weights at
 * `next`. */
ALWAYS_INLINE void multiply_tile(const wide_block *blocks, int64_t count, int first_row, const float *x,
                                 vec (*band_acc)[VECTORS], const char *next) {
  vec acc[TILE_ROWS][VECTORS];
  UNROLL for (int at = 0; at < TILE_ROWS * VECTORS; at++) acc[at / VECTORS][at % VECTORS] =
      band_acc[at / VECTORS][at % VECTORS];
  for (const wide_block *block = blocks; block < blocks + count;
       block++, x += (int64_t)BLOCK_COLUMNS * WIDTH) {
    uint64_t metadata[TILE_ROWS]; /* scaled, so that masking gives a byte offset into x */
    UNROLL for (int row = 0; row < TILE_ROWS; row++) metadata[row] =
        block->metadata[first_row + row] * sizeof(float[WIDTH]);
    for (int64_t slot = 0; slot < BLOCK_SLOTS;
         slot += 2, next += sizeof *block * TILE_ROWS / PANEL_ROWS / 8) {
      __builtin_prefetch(next);
      const char *group = (const char *)(x + slot * 2 * WIDTH);
      UNROLL for (int at = 0; at < 2 * TILE_ROWS; at++) {
        int row = at % TILE_ROWS;
        const vec *inputs = (const vec *)(group + (metadata[row] & 3 * sizeof(float[WIDTH])));
        __asm__(""
                : "+r"(inputs)); /* an indexed address would split each multiply-add in two on Intel cores */
        vec weight = vec_splat(block->values[slot + at / TILE_ROWS][first_row + row]);
        UNROLL for (int v = 0; v < VECTORS; v++) acc[row][v] = vec_fma(weight, inputs[v], acc[row][v]);
        metadata[row] >>= 2;
      }
    }
  }
  UNROLL for (int at = 0; at < TILE_ROWS * VECTORS; at++) band_acc[at / VECTORS][at % VECTORS] =
      acc[at / VECTORS][at % VECTORS];
}

_Static_assert(EXACT_BLOCKS - SLICE_BLOCKS >= 0, "a slice's int8 sums must be exact");

static void add_as_integers(vec (*totals)[VECTORS], vec (*part)[VECTORS]) {
  for (int row = 0; row < TILE_ROWS; row++) {
    for (int v = 0; v < VECTORS; v++)
      totals[row][v] = (vec)((ivec)totals[row][v] + __builtin_convertvector(part[row][v], ivec));
  }
}

static void multiply_band(const tiled_problem *job, int64_t tile, int64_t first_panel, int64_t panels) {
  const linear_problem *p = job->problem;
  const int64_t stride = p->group_size ? INT4_BLOCK_BYTES : block_bytes(dtype_bytes(p->value_dtype)),
                panel_bytes = job->blocks * stride;
  const bool is_exact = is_exact_product(p);
  vec acc[BAND_PANELS * PANEL_ROWS][VECTORS]; /* int32 ones, if they are exact */
  memset(acc, 0, (size_t)panels * PANEL_ROWS * sizeof acc[0]);

  for (int64_t block = 0; block < job->blocks; block += SLICE_BLOCKS) {
    int64_t count = smaller(SLICE_BLOCKS, job->blocks - block);
    const char *slice = job->part.weight + first_panel * panel_bytes + block * stride;
    for (int64_t panel = 0; panel < panels; panel++) {
      wide_block scratch[SLICE_BLOCKS];
      const wide_block *blocks =
          p->group_size ? widen_int4_blocks(job, first_panel + panel, block, count, scratch)
                        : widen_blocks(slice + panel * panel_bytes, p->value_dtype, count, scratch);
      const char *next = panel + 1 < panels ? slice + (panel + 1) * panel_bytes : slice + count * stride;
      for (int row = 0; row < PANEL_ROWS; row += TILE_ROWS) {
        vec(*totals)[VECTORS] = &acc[panel * PANEL_ROWS + row], part[TILE_ROWS][VECTORS];
        if (is_exact) memset(part, 0, sizeof part);
        multiply_tile(blocks, count, row, x_block(job, tile, block), is_exact ? part : totals,
                      next + count * stride * row / PANEL_ROWS);
        if (is_exact) add_as_integers(totals, part);
      }
    }
  }

  for (int64_t row = 0; row < panels * PANEL_ROWS; row += LANES) {
    for (int64_t token = 0; token < smaller(WIDTH, p->tokens - tile * WIDTH); token += LANES) {
      vec square[LANES];
      UNROLL for (int at = 0; at < LANES; at++) square[at] = acc[row + at][token / LANES];
      vec_transpose(square);
      for (int at = 0; at < LANES; at++) {
        finish_rows(job, tile * WIDTH + token + at, first_panel * PANEL_ROWS + row,
                    is_exact ? __builtin_convertvector((ivec)square[at], vec) : square[at]);
      }
    }
  }
}

/* An item is one panel for one tile of tokens. */
static void multiply(int64_t begin, int64_t end, void *argument) {
  const tiled_problem *job = argument;
  while (begin < end) {
    int64_t panel = begin % job->panels,
            panels = smaller(BAND_PANELS, smaller(end - begin, job->panels - panel));
    multiply_band(job, begin / job->panels, panel, panels);
    begin += panels;
  }
}

static size_t workspace(const kernel_job *call) {
  tiled_problem job = tile_problem(call, WIDTH);
  return workspace_bytes(call, &job);
}

/* Cycles for a vector of multiply-adds. */
COST_TERMS two_four_gemm_cycles = 1.4;

static double cost(const kernel_job *call) {
  tiled_problem job = tile_problem(call, WIDTH);
  return multiply_cost(&job, two_four_gemm_cycles);
}

static int64_t count_items(const tiled_problem *job) { return job->tiles * job->panels; }

static thin_status launch(const kernel_job *call) {
  return widen_and_multiply(call, tile_problem(call, WIDTH), widen, multiply, count_items);
}

const kernel VECTOR_NAME(two_four_gemm)[] = {
    {VECTOR_LABEL "_gemm", VECTOR_TARGET, DTYPES_FLOAT | DTYPES_8_BIT, .cost = cost, .workspace = workspace,
     .launch = launch},
    {0},
};
