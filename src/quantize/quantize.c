/* thin_quantize, which is also the first pass of a linear call that rounds x. */
#include "quantize/quantize.h"

#include "core/status.h"
#include "core/tensor.h"
#include "core/view.h"
#include "cpu/cpu.h"
#include "cuda/host/launch.h"
#include "quantize/problem.h"

static void quantize_rows(int64_t begin, int64_t end, void *argument) {
  const quantize_problem p = *(const quantize_problem *)argument;
  const int64_t columns = p.matrix.shape[1], step = p.matrix.strides[1];
  for (int64_t row = begin; row < end; row++) {
    int64_t first = row * p.matrix.strides[0], largest = 0;
    for (int64_t at = 0; at < columns; at++) {
      largest = larger(largest, magnitude_bits(load_float(p.matrix.data, p.matrix.dtype, first + at * step)));
    }
    row_scaling scaling = scaling_for((uint32_t)largest, p.values.dtype);
    store_float(p.scale.data, THIN_F32, row * p.scale.strides[0], scaling.scale);
    for (int64_t at = 0; at < columns; at++) {
      float value =
          scaled_for_rounding(load_float(p.matrix.data, p.matrix.dtype, first + at * step), scaling);
      ((uint8_t *)p.values.data)[matrix_offset(&p.values, row, at)] = float_to_byte(value, p.values.dtype);
    }
  }
}

static thin_status launch_on_cpu(const kernel_job *job) {
  quantize_problem p = *(const quantize_problem *)job->problem;
  cpu_parallel_for(job->context, p.matrix.shape[0], 8 * (double)p.matrix.shape[0] * (double)p.matrix.shape[1],
                   quantize_rows, &p);
  return THIN_OK;
}

static thin_status launch_on_gpu(const kernel_job *job, bool on_hopper) {
  quantize_problem p = *(const quantize_problem *)job->problem;
  p.is_aligned =
      dtype_bytes(p.matrix.dtype) == 2 && cuda_can_map(&p.matrix) && rows_are_aligned(&p.values, 8);
  cuda_grid grid = {.entry = on_hopper ? "sm90_quantize" : "sm80_quantize",
                    .blocks = p.matrix.shape[0],
                    .threads = QUANTIZE_THREADS,
                    .shared_bytes = QUANTIZE_THREADS / 32 * sizeof(uint32_t),
                    .dependent = on_hopper};
  return cuda_launch(job, &grid, &p);
}

static thin_status launch_on_sm80(const kernel_job *job) { return launch_on_gpu(job, false); }
static thin_status launch_on_sm90(const kernel_job *job) { return launch_on_gpu(job, true); }

static const kernel kernels[] = {
    {.name = "plain_quantize", .target = TARGET_PLAIN, .dtypes = DTYPES_8_BIT, .launch = launch_on_cpu},
    {.name = "sm90_quantize", .target = TARGET_SM90, .dtypes = DTYPES_8_BIT, .launch = launch_on_sm90},
    {.name = "sm80_quantize", .target = TARGET_SM80, .dtypes = DTYPES_8_BIT, .launch = launch_on_sm80},
    {0},
};

static const kernel *const files[] = {kernels, NULL};

const kernel_table quantize_table = {"quantize", files};

thin_status thin_quantize(const thin_context *context, const thin_tensor *matrix, const thin_tensor *values,
                          const thin_tensor *scale, const thin_call *call) {
  TRY(check_context(context));
  TRY(check_tensor(matrix, "matrix", 2, DTYPES_FLOAT));
  TRY(check_tensor(values, "values", 2, DTYPES_8_BIT));
  TRY(check_matrix(values, "values", values->dtype, matrix->shape[0], matrix->shape[1]));
  TRY(check_vector(scale, "scale", THIN_F32, matrix->shape[0]));
  TRY(check_writable(values, "values"));
  TRY(check_writable(scale, "scale"));
  TRY(check_apart(values, "values", matrix, "matrix"));
  TRY(check_apart(scale, "scale", matrix, "matrix"));
  TRY(check_apart(scale, "scale", values, "values"));
  quantize_problem problem = {.matrix = *matrix, .values = *values, .scale = *scale};
  return dispatch(&quantize_table, context, values->dtype, matrix->shape[0] ? &problem : NULL, call);
}

/* On a GPU, rows start on 128-byte cache lines, which TMA reads fastest. */
static int64_t rounded_columns(const kernel_job *job, const thin_tensor *matrix) {
  return job->context->cuda ? round_up(larger(matrix->shape[1], 1), 128) : matrix->shape[1];
}

static int64_t scale_bytes(int64_t rows) {
  return round_up(rows * (int64_t)sizeof(float), WORKSPACE_ALIGNMENT);
}

size_t rounded_operand_bytes(const kernel_job *job, const thin_tensor *matrix, thin_dtype dtype) {
  if (matrix->dtype == dtype && (!job->context->cuda || cuda_can_map(matrix))) return 0;
  const int64_t rows = matrix->shape[0];
  return (size_t)(scale_bytes(rows) + round_up(rows * rounded_columns(job, matrix), WORKSPACE_ALIGNMENT));
}

thin_status round_operand(const kernel_job *job, thin_tensor *matrix, thin_tensor *scale, thin_dtype dtype) {
  if (rounded_operand_bytes(job, matrix, dtype) == 0) return THIN_OK;
  const thin_tensor given = *matrix;
  const int64_t rows = given.shape[0];
  *matrix =
      thin_matrix((char *)job->workspace + scale_bytes(rows), dtype, rows, rounded_columns(job, &given));
  if (given.dtype != dtype) *scale = thin_vector(job->workspace, THIN_F32, rows);
  kernel_job pass = *job;
  pass.problem = &(quantize_problem){.matrix = given, .values = *matrix, .scale = *scale};
  return kernel_at(&quantize_table, job->context, 0)->launch(&pass);
}
