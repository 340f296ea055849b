/* 2:4 linear for a few tokens. A vector runs down the rows: a group's four inputs are repeated across it, and
 * one shuffle picks each row's own. Weights stream through once for each tile of tokens. */
#include "two_four/cpu/linear.h"

enum {
  MAX_WIDTH = VECTOR_REGISTERS / 2, /* accumulators take half of the registers */
  MAX_VECTORS = 4,                  /* vectors of rows at a time; several hide latency */
  BAND_ROWS = MAX_VECTORS * LANES,
  PREFETCH_BYTES = 2304,
};

static tiled_problem tile_for_gemv(const kernel_job *job) {
  int64_t tokens = ((const linear_problem *)job->problem)->tokens, width = 1;
  while (width < tokens && width < MAX_WIDTH) width *= 2;
  return tile_problem(job, width);
}

/* Inside a block, x is [group][token][4]. */
static void widen(int64_t begin, int64_t end, void *argument) {
  const tiled_problem *job = argument;
  for (int64_t item = begin; item < end; item++) {
    int64_t tile = item / job->blocks, block = item % job->blocks;
    float *to = x_block(job, tile, block);
    for (int64_t token = 0; token < job->width; token++) {
      for (int64_t column = 0; column < BLOCK_COLUMNS; column += LANES) {
        vec values = load_x(job->problem, tile * job->width + token, block * BLOCK_COLUMNS + column);
        for (int64_t at = 0; at < LANES; at += 4) {
          memcpy(to + (column + at) * job->width + 4 * token, (const float *)&values + at, 4 * sizeof(float));
        }
      }
    }
  }
}

ALWAYS_INLINE void multiply_vectors(const tiled_problem *job, int64_t first_row, int64_t tile,
                                    thin_dtype dtype, int width, int vectors) {
  const int64_t element_bytes = dtype == THIN_F32 ? 4 : 1 + !(DTYPES_8_BIT & DTYPE_BIT(dtype)),
                stride = block_bytes(element_bytes);
  const char *blocks[MAX_VECTORS];
  vec acc[MAX_VECTORS][MAX_WIDTH];
  int64_t lanes[MAX_VECTORS]; /* where each vector starts within its panel */
  UNROLL for (int64_t vector = 0; vector < vectors; vector++) {
    int64_t row = first_row + vector * LANES;
    blocks[vector] = job->part.weight + smaller(row / PANEL_ROWS, job->panels - 1) * job->blocks * stride;
    lanes[vector] = row % PANEL_ROWS;
    UNROLL for (int token = 0; token < width; token++) acc[vector][token] = vec_splat(0);
  }

  const bool is_exact = dtype == THIN_I8 && is_exact_product(job->problem);
  ivec totals[MAX_WIDTH];
  if (is_exact) memset(totals, 0, sizeof totals);

  const float *x = x_block(job, tile, 0);
  for (int64_t block = 0; block < job->blocks; block++) {
    uvec metadata[MAX_VECTORS];
    UNROLL for (int vector = 0; vector < vectors; vector++) metadata[vector] =
        (uvec)vec_load(blocks[vector] + 4 * lanes[vector]);
    for (int64_t slot = 0; slot < BLOCK_SLOTS; slot += 2, x += 4L * width) {
      UNROLL for (int vector = 0; vector < vectors; vector++) {
        const char *values = blocks[vector] + BLOCK_METADATA_BYTES + slot * PANEL_ROWS * element_bytes;
        __builtin_prefetch(values + PREFETCH_BYTES);
        if (dtype == THIN_F32) __builtin_prefetch(values + PREFETCH_BYTES + 64);
        UNROLL for (int64_t kept = 0; kept < 2; kept++) {
          vec weights = load_values(values, dtype, kept * PANEL_ROWS + lanes[vector]);
          UNROLL for (int64_t token = 0; token < width; token++) {
            acc[vector][token] = vec_fma(weights, vec_pick(vec_load_four(x + 4 * token), metadata[vector]),
                                         acc[vector][token]);
          }
          metadata[vector] >>= 2;
        }
      }
    }
    UNROLL for (int vector = 0; vector < vectors; vector++) {
      blocks[vector] += stride;
      __builtin_prefetch(blocks[vector] + PREFETCH_BYTES);
    }
    if (is_exact && (job->blocks - 1 - block) % EXACT_BLOCKS == 0) {
      UNROLL for (int at = 0; at < vectors * width; at++) {
        totals[at] += __builtin_convertvector(acc[at / width][at % width], ivec);
        acc[at / width][at % width] = vec_splat(0);
      }
    }
  }

  vec finished[MAX_WIDTH]; /* a copy that may be indexed, so that `acc` stays in registers */
  UNROLL for (int at = 0; at < vectors * width; at++) finished[at] = acc[at / width][at % width];
  for (int64_t at = 0; at < (int64_t)vectors * width; at++) {
    if (is_exact) finished[at] = __builtin_convertvector(totals[at], vec);
    finish_rows(job, tile * width + at % width, first_row + at / width * LANES, finished[at]);
  }
}

/* The same for int4. The sums of the blocks that share a scale are multiplied by it together. */
ALWAYS_INLINE void multiply_int4_vectors(const tiled_problem *job, int64_t first_row, int64_t tile, int width,
                                         int vectors) {
  const char *blocks[MAX_VECTORS];
  int64_t rows[MAX_VECTORS];
  UNROLL for (int64_t vector = 0; vector < vectors; vector++) {
    rows[vector] = smaller(first_row + vector * LANES, job->panels * PANEL_ROWS - LANES);
    blocks[vector] = job->part.weight + rows[vector] / PANEL_ROWS * job->blocks * INT4_BLOCK_BYTES +
                     rows[vector] % PANEL_ROWS * 4;
  }
  vec totals[MAX_WIDTH];
  memset(totals, 0, (size_t)vectors * width * sizeof(vec));

  const int64_t other_panels = (vectors * LANES - 1) / PANEL_ROWS;
  const float *x = x_block(job, tile, 0);
  for (int64_t first = 0, end; first < job->blocks; first = end) {
    end = smaller(first + (INT64_C(1) << job->scale_shift), job->blocks);
    vec acc[MAX_VECTORS][MAX_WIDTH];
    UNROLL for (int at = 0; at < vectors * width; at++) acc[at / width][at % width] = vec_splat(0);
    for (int64_t half = 2 * first; half < 2 * end; half++) {
      /* At a panel's end, prefetching passes over the panels that the other vectors have read. */
      const bool is_at_end = (job->blocks - half / 2) * INT4_BLOCK_BYTES <= PREFETCH_BYTES;
      const int64_t ahead = PREFETCH_BYTES + (is_at_end ? other_panels * job->blocks * INT4_BLOCK_BYTES : 0);
      uvec metadata[MAX_VECTORS], values[MAX_VECTORS];
      UNROLL for (int vector = 0; vector < vectors; vector++) {
        const char *block = blocks[vector] + (half >> 1) * INT4_BLOCK_BYTES;
        const char *words = block + (1 + (half & 1)) * BLOCK_METADATA_BYTES;
        __builtin_prefetch(block + ahead);
        __builtin_prefetch(words + ahead);
        metadata[vector] = (uvec)vec_load(block + 2 * (half & 1)); /* the low halves count */
        values[vector] = (uvec)vec_load(words);
      }
      UNROLL for (int group = 0; group < 4; group++, x += 4L * width) {
        UNROLL for (int vector = 0; vector < vectors; vector++) {
          const uvec indices = metadata[vector] >> 4 * group;
          const vec first_weights = vec_from_nibble(values[vector], 2 * group),
                    second_weights = vec_from_nibble(values[vector], 2 * group + 1);
          UNROLL for (int64_t token = 0; token < width; token++) {
            const vec four = vec_load_four(x + 4 * token);
            const vec second_inputs =
                width < vectors ? vec_pick_second(four, indices) : vec_pick(four, indices >> 2);
            acc[vector][token] = vec_fma(first_weights, vec_pick(four, indices), acc[vector][token]);
            acc[vector][token] = vec_fma(second_weights, second_inputs, acc[vector][token]);
          }
        }
      }
    }
    UNROLL for (int vector = 0; vector < vectors; vector++) {
      const vec scales = load_int4_scales(job, rows[vector], first);
      __builtin_prefetch(int4_scales_at(job, rows[vector] + (int64_t)vectors * LANES, first));
      UNROLL for (int token = 0; token < width; token++) {
        totals[vector * width + token] = vec_fma(acc[vector][token], scales, totals[vector * width + token]);
      }
    }
  }
  for (int64_t at = 0; at < (int64_t)vectors * width; at++)
    finish_rows(job, tile * width + at % width, first_row + at / width * LANES, totals[at]);
}

ALWAYS_INLINE void multiply_band(const tiled_problem *job, int64_t band, thin_dtype dtype, int width) {
  int vectors = MAX_WIDTH / width < MAX_VECTORS ? MAX_WIDTH / width : MAX_VECTORS;
  int64_t end = smaller((band + 1) * BAND_ROWS, job->part.rows);
  for (int64_t row = band * BAND_ROWS; row < end; row += (int64_t)vectors * LANES) {
    for (int64_t tile = 0; tile < job->tiles; tile++) {
      if (dtype == THIN_I4) {
        multiply_int4_vectors(job, row, tile, width, vectors);
      } else {
        multiply_vectors(job, row, tile, dtype, width, vectors);
      }
    }
  }
}

ALWAYS_INLINE void multiply_band_as(const tiled_problem *job, int64_t band, thin_dtype dtype) {
  if (job->width == MAX_WIDTH) {
    multiply_band(job, band, dtype, MAX_WIDTH);
  } else if (job->width == 1) {
    multiply_band(job, band, dtype, 1);
  } else if (job->width == 2) {
    multiply_band(job, band, dtype, 2);
  } else if (job->width == 4) {
    multiply_band(job, band, dtype, 4);
  } else {
    multiply_band(job, band, dtype, 8);
  }
}

static void multiply(int64_t begin, int64_t end, void *argument) {
  const tiled_problem *job = argument;
  for (int64_t band = begin; band < end; band++) {
    switch (job->problem->value_dtype) {
      case THIN_I4: multiply_band_as(job, band, THIN_I4); break;
      case THIN_I8: multiply_band_as(job, band, THIN_I8); break;
      case THIN_F8_E4M3: multiply_band_as(job, band, THIN_F8_E4M3); break;
      case THIN_F16: multiply_band_as(job, band, THIN_F16); break;
      case THIN_BF16: multiply_band_as(job, band, THIN_BF16); break;
      default: multiply_band_as(job, band, THIN_F32);
    }
  }
}

static size_t workspace(const kernel_job *call) {
  tiled_problem job = tile_for_gemv(call);
  return workspace_bytes(call, &job);
}

/* Cycles for a vector of multiply-adds. */
COST_TERMS two_four_gemv_cycles = 1.6;

static double cost(const kernel_job *call) {
  tiled_problem job = tile_for_gemv(call);
  return multiply_cost(&job, two_four_gemv_cycles);
}

static int64_t count_items(const tiled_problem *job) { return divide_up(job->part.rows, BAND_ROWS); }

static thin_status launch(const kernel_job *call) {
  return widen_and_multiply(call, tile_for_gemv(call), widen, multiply, count_items);
}

const kernel VECTOR_NAME(two_four_gemv)[] = {
    {VECTOR_LABEL "_gemv", VECTOR_TARGET, DTYPES_FLOAT | DTYPES_8_BIT, .cost = cost, .workspace = workspace,
     .launch = launch},
    {0},
};
