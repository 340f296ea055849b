/* thin_prune_and_pack and thin_decay_pruned: check, choose, launch. */
#include "two_four/format/training.h"

#include <math.h>
#include <stdlib.h>

#include "core/dtype.h"
#include "core/status.h"
#include "core/tensor.h"
#include "core/view.h"
#include "cpu/cpu.h"
#include "two_four/two_four.h"

DECLARE_VECTOR_KERNELS(two_four_prune_and_pack);
DECLARE_VECTOR_KERNELS(two_four_decay);
extern const kernel two_four_sm80_prune_and_pack[], two_four_sm80_decay[];

static const kernel *const pack_files[] = {two_four_sm80_prune_and_pack,
                                           VECTOR_VARIANTS(two_four_prune_and_pack), NULL};
static const kernel *const decay_files[] = {two_four_sm80_decay, VECTOR_VARIANTS(two_four_decay), NULL};

const kernel_table two_four_prune_and_pack_table = {"prune_and_pack", pack_files};
const kernel_table two_four_decay_table = {"decay_pruned", decay_files};

static thin_status start_problem(const thin_context *context, const thin_tensor *matrix,
                                 const thin_training_options *options, training_problem *problem) {
  thin_training_options settings;
  TRY(READ_STRUCT(&settings, options));
  if (settings.is_by_rows != 0 && settings.is_by_rows != 1)
    return FAIL(THIN_INVALID, "is_by_rows is %d; expected 0 or 1", settings.is_by_rows);
  TRY(check_context(context));
  TRY(check_tensor(matrix, "matrix", 2, DTYPES_FLOAT));
  thin_dtype dtype = settings.dtype ? settings.dtype : matrix->dtype;
  if (dtype_bytes(dtype) == 0) return FAIL(THIN_INVALID, "%d is not a number type", (int)dtype);
  if (dtype != matrix->dtype && (matrix->dtype != THIN_F32 || !(DTYPES_16_BIT & DTYPE_BIT(dtype)))) {
    return FAIL(THIN_UNSUPPORTED,
                "matrix is %s and options.dtype is %s; only fp32 is rounded, to fp16 or bf16",
                dtype_name(matrix->dtype), dtype_name(dtype));
  }
  if (context->cuda && dtype == THIN_F32) {
    return FAIL(THIN_UNSUPPORTED, "matrix is fp32, and a GPU packs fp16 or bf16; name one in options.dtype");
  }
  *problem = (training_problem){
      .matrix = *matrix, .dtype = dtype, .kind = settings.is_by_rows ? BY_ROWS : TRANSPOSABLE, .one = 1};
  return THIN_OK;
}

/* Kernels read along rows. The mask turns with the matrix, so a column-major one is solved as its transpose.
 */
static const training_problem *along_rows(training_problem *problem) {
  if (llabs(problem->matrix.strides[1]) <= llabs(problem->matrix.strides[0])) return problem;
  if (problem->kind == BY_ROWS) problem->kind = BY_COLUMNS;
  char *packed = problem->packed;
  problem->packed = problem->transposed;
  problem->transposed = packed;
  problem->matrix = transposed(problem->matrix);
  if (problem->gradient.rank) problem->gradient = transposed(problem->gradient);
  return problem;
}

/* `made` receives the descriptor of such a weight, with the memory that `packed` has. */
static thin_status describe_output(const thin_context *context, thin_dtype dtype, int64_t rows,
                                   int64_t columns, const thin_packed *packed, thin_packed *made) {
  thin_packed given;
  TRY(read_descriptor(context, packed, "packed", &given));
  if (given.pattern != THIN_2_4)
    return FAIL(THIN_INVALID, "%d is not a pattern that training packs", (int)given.pattern);
  *made = two_four_describe(context, dtype, rows, columns);
  return two_four_adopt_storage(&given, made);
}

static thin_status check_output(const thin_packed *made, const char *name, const thin_tensor *matrix) {
  if (made->bytes > 0 && !made->data) return FAIL(THIN_INVALID, "%s has no data", name);
  return check_outside_weight(matrix, "matrix", made);
}

thin_status thin_prune_and_pack(const thin_context *context, const thin_tensor *matrix, thin_packed *packed,
                                thin_packed *transposed, const thin_training_options *options,
                                const thin_call *call) {
  training_problem problem;
  TRY(start_problem(context, matrix, options, &problem));
  if (transposed && problem.kind == BY_ROWS) return FAIL(THIN_INVALID, "a mask by rows has no 2:4 transpose");
  thin_packed made, turned = {0};
  const int64_t rows = matrix->shape[0], columns = matrix->shape[1];
  TRY(describe_output(context, problem.dtype, rows, columns, packed, &made));
  if (transposed) TRY(describe_output(context, problem.dtype, columns, rows, transposed, &turned));
  if (made.data || turned.data) {
    TRY(check_output(&made, "packed", matrix));
    TRY(check_output(&turned, "transposed", matrix));
    thin_tensor turned_bytes = thin_vector(turned.data, THIN_U8, (int64_t)turned.bytes);
    TRY(check_outside_weight(&turned_bytes, "transposed", &made));
    if (made.bytes > 0) problem.packed = made.data;
    if (turned.bytes > 0) problem.transposed = turned.data;
  }
  TRY(dispatch(&two_four_prune_and_pack_table, context, problem.dtype,
               problem.packed || problem.transposed ? along_rows(&problem) : NULL, call));
  WRITE_STRUCT(packed, &made);
  if (transposed) WRITE_STRUCT(transposed, &turned);
  return THIN_OK;
}

thin_status thin_decay_pruned(const thin_context *context, const thin_tensor *matrix, float strength,
                              const thin_tensor *gradient, const thin_training_options *options,
                              const thin_call *call) {
  training_problem problem;
  TRY(start_problem(context, matrix, options, &problem));
  if (!isfinite(strength)) return FAIL(THIN_INVALID, "strength is %f; expected a finite number", strength);
  TRY(check_matrix(gradient, "gradient", matrix->dtype, matrix->shape[0], matrix->shape[1]));
  TRY(check_writable(gradient, "gradient"));
  TRY(check_apart(gradient, "gradient", matrix, "matrix"));
  problem.gradient = *gradient;
  problem.strength = strength;
  return dispatch(&two_four_decay_table, context, problem.dtype,
                  tensor_is_empty(matrix) ? NULL : along_rows(&problem), call);
}
