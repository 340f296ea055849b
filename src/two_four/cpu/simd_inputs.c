/* 2:4 inputs on the CPU. The tokens are packed as panels, and the many-token kernel (simd_gemm.c) multiplies
 * them by one band of the weight's rows at a time, so that the workspace stays small. */
#include "core/status.h"
#include "core/tensor.h"
#include "core/view.h"
#include "cpu/activation.h"
#include "cpu/cpu.h"
#include "quantize/eight_bit.h"
#include "two_four/format/inputs.h"
#include "two_four/inputs.h"

enum { BAND_OUTPUTS = 256, BLOCK_GROUPS = BLOCK_COLUMNS / 4 };

extern const kernel VECTOR_NAME(two_four_gemm)[];

typedef struct {
  const input_problem *problem;
  linear_problem product; /* of one band, into fp32 sums of [outputs, tokens] */
  int64_t first_output;
} input_job;

/* ---- Packing ---- */

static vec load_columns(const thin_tensor *matrix, int64_t token, int64_t column) {
  return vec_load_strided(matrix->data, matrix->dtype, matrix_offset(matrix, token, column),
                          matrix->strides[1], matrix->shape[1] - column);
}

static vec rounded_to(thin_dtype dtype, vec values) {
  if (dtype == THIN_F32) return values;
  uint16_t bits[LANES];
  for (int lane = 0; lane < LANES; lane++)
    bits[lane] = dtype == THIN_F16 ? float_to_f16(values[lane]) : float_to_bf16(values[lane]);
  return dtype == THIN_F16 ? vec_load_f16(bits) : vec_load_bf16(bits);
}

/* Zero outside x. */
static vec load_inputs(const input_problem *p, int64_t token, int64_t column) {
  if (token >= p->x.shape[0]) return vec_splat(0);
  const vec x = load_columns(&p->x, token, column);
  if (p->gate.rank)
    return rounded_to(p->x.dtype, vec_activate(load_columns(&p->gate, token, column), p->activation) * x);
  return p->activation == THIN_IDENTITY ? x : rounded_to(p->x.dtype, vec_activate(x, p->activation));
}

static vec load_importance(const thin_tensor *importance, int64_t column) {
  if (!importance->rank) return vec_splat(1);
  return vec_load_strided(importance->data, THIN_F32, column * importance->strides[0], importance->strides[0],
                          importance->shape[0] - column);
}

/* Finds what a token keeps of one block of columns, and gives its word of metadata. */
static uint32_t prune_block(const input_problem *p, int64_t token, int64_t block, float *kept) {
  float values[BLOCK_COLUMNS], importance[BLOCK_COLUMNS];
  for (int at = 0; at < BLOCK_COLUMNS; at += LANES) {
    vec_store(values + at, load_inputs(p, token, block * BLOCK_COLUMNS + at));
    vec_store(importance + at, load_importance(&p->importance, block * BLOCK_COLUMNS + at));
  }
  uint32_t scores[BLOCK_COLUMNS], metadata = 0;
  for (int at = 0; at < BLOCK_COLUMNS; at++) scores[at] = score_of(values[at], importance[at]);
  for (int64_t group = 0; group < BLOCK_GROUPS; group++) {
    const kept_places places = places_of_best_two(scores + 4 * group);
    kept[2 * group] = values[4 * group + places.first];
    kept[2 * group + 1] = values[4 * group + places.second];
    metadata |= nibble_of_places(places) << 4 * group;
  }
  return metadata;
}

static row_scaling scaling_of(const input_problem *p, int64_t token) {
  int64_t largest = 0;
  for (int64_t block = 0; block < blocks_along(p->x.shape[1]); block++) {
    float kept[BLOCK_SLOTS];
    prune_block(p, token, block, kept);
    for (int slot = 0; slot < BLOCK_SLOTS; slot++) largest = larger(largest, magnitude_bits(kept[slot]));
  }
  return scaling_for((uint32_t)largest, THIN_F8_E4M3);
}

static void pack_token(const input_job *job, int64_t token) {
  const input_problem *p = job->problem;
  const linear_part *part = &job->product.parts[0];
  const int64_t blocks = blocks_along(p->x.shape[1]), stride = block_bytes(dtype_bytes(p->weight.dtype)),
                row = token % PANEL_ROWS;
  const row_scaling scaling = part->scale ? scaling_of(p, token) : (row_scaling){1, 1};
  if (part->scale && token < part->rows) ((float *)part->scale)[token] = scaling.scale;
  for (int64_t block = 0; block < blocks; block++) {
    char *to = (char *)part->weight + (token / PANEL_ROWS * blocks + block) * stride;
    uint8_t *values = (uint8_t *)to + BLOCK_METADATA_BYTES;
    float kept[BLOCK_SLOTS];
    ((uint32_t *)to)[row] = prune_block(p, token, block, kept);
    for (int64_t slot = 0; slot < BLOCK_SLOTS; slot++) {
      if (part->scale) {
        values[slot * PANEL_ROWS + row] = float_to_e4m3(scaled_for_rounding(kept[slot], scaling));
      } else {
        store_float(values, p->x.dtype, slot * PANEL_ROWS + row, kept[slot]);
      }
    }
  }
}

static void pack_panels(int64_t begin, int64_t end, void *argument) {
  for (int64_t token = begin * PANEL_ROWS; token < end * PANEL_ROWS; token++) pack_token(argument, token);
}

/* ---- The product ---- */

/* Adds the bias to a band's sums, and rounds them into y. */
static void finish_tokens(int64_t begin, int64_t end, void *argument) {
  const input_job *job = argument;
  const thin_tensor *bias = &job->problem->bias, *y = &job->problem->y, *sums = &job->product.y;
  for (int64_t token = begin; token < end; token++) {
    for (int64_t at = 0; at < sums->shape[0]; at += LANES) {
      const int64_t output = job->first_output + at, count = sums->shape[0] - at;
      vec results =
          vec_load_strided(sums->data, THIN_F32, matrix_offset(sums, at, token), sums->strides[0], count);
      if (bias->rank)
        results += vec_load_strided(bias->data, y->dtype, output * bias->strides[0], bias->strides[0], count);
      vec_store_strided(y->data, y->dtype, matrix_offset(y, token, output), y->strides[1], count, results);
    }
  }
}

static void choose_band(input_job *job, int64_t first) {
  const input_problem *p = job->problem;
  const int64_t outputs = smaller(BAND_OUTPUTS, p->weight.shape[0] - first);
  job->first_output = first;
  job->product.tokens = outputs;
  job->product.x = rows_of(&p->weight, first, outputs);
  job->product.x_scale = rows_of(&p->weight_scale, first, outputs);
}

static input_job first_band(const kernel_job *call) {
  input_job job = {call->problem, swapped_product(call->context, call->problem), 0};
  choose_band(&job, 0);
  return job;
}

static size_t sums_bytes(const linear_problem *band) {
  return (size_t)round_up(band->tokens * band->rows * (int64_t)sizeof(float), WORKSPACE_ALIGNMENT);
}

static size_t workspace(const kernel_job *call) {
  const input_job job = first_band(call);
  const kernel_job gemm = {call->context, .problem = &job.product};
  return packed_inputs_bytes(&job.product) + sums_bytes(&job.product) +
         VECTOR_NAME(two_four_gemm)->workspace(&gemm);
}

static thin_status launch(const kernel_job *call) {
  enum { OPERATIONS_PER_INPUT = 8, OPERATIONS_PER_OUTPUT = 4 };
  input_job job = first_band(call);
  linear_problem *band = &job.product;
  const int64_t tokens = band->rows;
  char *sums = (char *)call->workspace + packed_inputs_bytes(band);
  const kernel_job gemm = {call->context, band, .workspace = sums + sums_bytes(band)};
  place_packed_inputs(band, call->workspace);
  cpu_parallel_for(call->context, divide_up(tokens, PANEL_ROWS),
                   (double)tokens * (double)band->columns * OPERATIONS_PER_INPUT, pack_panels, &job);
  for (int64_t first = 0; first < job.problem->weight.shape[0]; first += BAND_OUTPUTS) {
    choose_band(&job, first);
    band->y = thin_matrix(sums, THIN_F32, band->tokens, tokens);
    TRY(VECTOR_NAME(two_four_gemm)->launch(&gemm));
    cpu_parallel_for(call->context, tokens, (double)(tokens * band->tokens) * OPERATIONS_PER_OUTPUT,
                     finish_tokens, &job);
  }
  return THIN_OK;
}

const kernel VECTOR_NAME(two_four_inputs)[] = {
    {VECTOR_LABEL "_inputs", VECTOR_TARGET, DTYPES_FLOAT | DTYPE_BIT(THIN_F8_E4M3), .workspace = workspace,
     .launch = launch},
    {0},
};
