/* What the two CPU linear kernels share. */
#pragma once

#include "core/status.h"
#include "core/view.h"
#include "cpu/activation.h"
#include "cpu/cpu.h"
#include "quantize/eight_bit.h"
#include "two_four/two_four.h"

/* A problem whose x has been widened to fp32, zero-padded and cut into tiles of tokens. */
typedef struct {
  const linear_problem *problem;
  float *x;
  int64_t width; /* tokens in a tile */
  int64_t tiles;
  int64_t blocks;              /* along a panel */
  int64_t scales, scale_shift; /* int4: how many a row has, and the logarithm of the blocks that share one */

  /* The weights take turns. A gate's results go to fp32, and up's are then multiplied by them. */
  linear_part part;
  int64_t panels;
  thin_tensor y;
  const float *gate;
} tiled_problem;

static inline tiled_problem tile_problem(const kernel_job *job, int64_t width) {
  const linear_problem *p = job->problem;
  tiled_problem made = {
      .problem = p, .width = width, .tiles = divide_up(p->tokens, width), .blocks = blocks_along(p->columns)};
  if (p->group_size) {
    made.scales = scales_along(p->columns, p->group_size);
    made.scale_shift =
        p->group_size == THIN_WHOLE_ROW ? 30 : __builtin_ctzll((uint64_t)p->group_size / BLOCK_COLUMNS);
  }
  return made;
}

/* Where a tile's share of one block of columns starts. Each kernel orders the floats inside in its own way.
 */
static inline float *x_block(const tiled_problem *job, int64_t tile, int64_t block) {
  return job->x + (tile * job->blocks + block) * BLOCK_COLUMNS * job->width;
}

static inline size_t x_bytes(const tiled_problem *job) {
  return (size_t)(job->tiles * job->blocks * BLOCK_COLUMNS * job->width) * sizeof(float);
}

static inline size_t workspace_bytes(const kernel_job *call, const tiled_problem *job) {
  const linear_problem *p = job->problem;
  const size_t gate_bytes = p->is_gated ? (size_t)(p->tokens * p->parts[0].rows) * sizeof(float) : 0;
  return rounded_x_bytes(call) + x_bytes(job) + gate_bytes;
}

static inline vec load_x(const linear_problem *p, int64_t token, int64_t column) {
  vec values = {0};
  if (token >= p->tokens || column >= p->columns) return values;
  if (p->quantizes_x) {
    const uint8_t *row = (const uint8_t *)p->x.data + token * p->x.strides[0];
    for (int lane = 0; lane < LANES && column + lane < p->columns; lane++) {
      values[lane] = byte_to_float(row[(column + lane) * p->x.strides[1]], p->x.dtype);
    }
    return values;
  }
  return vec_load_strided(p->x.data, p->dtype, matrix_offset(&p->x, token, column), p->x.strides[1],
                          p->columns - column);
}

/* LANES adjacent kept values. finish_rows makes up for the unit of fp8 ones. */
ALWAYS_INLINE vec load_values(const char *values, thin_dtype dtype, int64_t at) {
  if (dtype == THIN_I8) return vec_load_i8(values + at);
  return dtype == THIN_F8_E4M3 ? vec_load_e4m3(values + at) : vec_load_as(values, dtype, at);
}

/* The scales of LANES rows of an int4 weight, for one block. `row` starts a vector of a panel. */
ALWAYS_INLINE const char *int4_scales_at(const tiled_problem *job, int64_t row, int64_t block) {
  const linear_problem *p = job->problem;
  const int64_t number = row / PANEL_ROWS * job->scales + (block >> job->scale_shift);
  return (const char *)job->part.int4_scales +
         (number * PANEL_ROWS + row % PANEL_ROWS) * (p->dtype == THIN_F32 ? 4 : 2);
}

ALWAYS_INLINE vec load_int4_scales(const tiled_problem *job, int64_t row, int64_t block) {
  const linear_problem *p = job->problem;
  return p->columns ? vec_load_as(int4_scales_at(job, row, block), p->dtype, 0) : vec_splat(0);
}

/* Products of int8 numbers add up exactly in fp32 over this many blocks. Their accumulators then move to
 * int32 totals. */
enum { EXACT_BLOCKS = (1 << 24) / (128 * 128 * BLOCK_SLOTS) };

static inline bool is_exact_product(const linear_problem *p) { return p->x.dtype == THIN_I8; }

/* Scales the accumulators of LANES rows, adds the bias, activates them, and stores those that exist. */
static inline void finish_rows(const tiled_problem *job, int64_t token, int64_t row, vec acc) {
  const linear_problem *p = job->problem;
  const thin_tensor *bias = &job->part.bias, *y = &job->y;
  int64_t count = job->part.rows - row;
  if (token >= p->tokens || count <= 0) return;
  if (p->value_dtype == THIN_F8_E4M3) acc *= 256;
  if (p->quantizes_x) acc *= load_float(p->x_scale.data, THIN_F32, token * p->x_scale.strides[0]);
  if (job->part.scale) acc *= vec_load_strided(job->part.scale, THIN_F32, row, 1, count);
  if (bias->data)
    acc += vec_load_strided(bias->data, p->dtype, row * bias->strides[0], bias->strides[0], count);
  acc = job->gate ? acc * vec_load_strided(job->gate, THIN_F32, token * job->part.rows + row, 1, count)
                  : vec_activate(acc, p->activation);
  vec_store_strided(y->data, y->dtype, matrix_offset(y, token, row), y->strides[1], count, acc);
}

/* Rounds x if the weights want that, runs `widen` over the blocks of every tile of x, then `multiply` over
 * each weight's items. */
static inline thin_status widen_and_multiply(const kernel_job *call, tiled_problem job, thin_task widen,
                                             thin_task multiply,
                                             int64_t (*count_items)(const tiled_problem *)) {
  linear_problem p;
  TRY(with_rounded_x(call, &p));
  job.problem = &p;
  job.x = (float *)((char *)call->workspace + rounded_x_bytes(call));
  const size_t x_floats = x_bytes(&job) / sizeof(float);
  cpu_parallel_for(call->context, job.tiles * job.blocks, (double)x_floats, widen, &job);

  float *gate = job.x + x_floats;
  int64_t first_row = 0;
  for (int at = 0; at < p.part_count; at++) {
    job.part = p.parts[at];
    job.panels = divide_up(job.part.rows, PANEL_ROWS);
    job.y = p.y;
    if (!p.is_gated) {
      job.y.data = (char *)p.y.data + first_row * p.y.strides[1] * dtype_bytes(p.dtype);
    } else if (at == 0) {
      job.y = thin_matrix(gate, THIN_F32, p.tokens, job.part.rows);
    } else {
      job.gate = gate;
    }
    cpu_parallel_for(call->context, count_items(&job), (double)x_floats * (double)job.part.rows / LANES,
                     multiply, &job);
    first_row += job.part.rows;
  }
  return THIN_OK;
}

/* Microseconds on one core, given the cycles that a vector of multiply-adds takes. */
static inline double multiply_cost(const tiled_problem *job, double cycles) {
  double products = (double)(round_up(job->problem->rows, PANEL_ROWS) * job->blocks) * BLOCK_SLOTS *
                    (double)(job->tiles * job->width);
  return products / LANES * cycles / CPU_CYCLES_PER_US;
}
