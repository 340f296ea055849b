/* thin_apply_mask: check, choose, launch. */
#include "core/dtype.h"
#include "core/status.h"
#include "core/tensor.h"
#include "prune/format/bitmask.h"
#include "prune/prune.h"

extern const kernel prune_sm80_bitmasks[], prune_plain_bitmasks[];

static const kernel *const files[] = {prune_sm80_bitmasks, prune_plain_bitmasks, NULL};

const kernel_table prune_bitmask_table = {"apply_mask", files};

static bool is_contiguous(const thin_tensor *matrix) {
  return matrix->strides[1] == 1 && matrix->strides[0] == matrix->shape[1];
}

static thin_tensor as_one_row(const thin_tensor *matrix) {
  return thin_matrix(matrix->data, matrix->dtype, 1, matrix->shape[0] * matrix->shape[1]);
}

thin_status thin_apply_mask(const thin_context *context, const thin_tensor *matrix, const thin_tensor *mask,
                            const thin_call *call) {
  TRY(check_context(context));
  TRY(check_tensor(matrix, "matrix", 2, DTYPES_FLOAT));
  TRY(check_matrix(mask, "mask", THIN_U8, matrix->shape[0], divide_up(matrix->shape[1], MASK_BITS)));
  TRY(check_writable(matrix, "matrix"));
  TRY(check_apart(matrix, "matrix", mask, "mask"));
  bitmask_problem problem = {*matrix, *mask, rows_are_aligned(matrix, MASKED_PIECE_BYTES)};
  /* Short rows would leave most of a GPU block idle. */
  if (is_contiguous(matrix) && is_contiguous(mask) && matrix->shape[1] % MASK_BITS == 0) {
    problem.matrix = as_one_row(matrix);
    problem.mask = as_one_row(mask);
  }
  return dispatch(&prune_bitmask_table, context, matrix->dtype, tensor_is_empty(matrix) ? NULL : &problem,
                  call);
}
