/* thin_sparsegpt_sweep: check, choose, launch. */
#include <inttypes.h>

#include "core/dtype.h"
#include "core/status.h"
#include "core/tensor.h"
#include "prune/prune.h"
#include "prune/ranking.h"

static const kernel *const files[] = {prune_sm80_sweeps, prune_plain_sweeps, NULL};

const kernel_table prune_sweep_table = {"sparsegpt_sweep", files};

static const number_grid grids[] = {
    [THIN_F16] = {10, 0x1p-24F, 65504},      [THIN_BF16] = {7, 0x1p-133F, 0x1.FEp127F},
    [THIN_F8_E4M3] = {3, 0x1p-9F, 448},      [THIN_I8] = {7, 1, 127},
    [THIN_I4] = {3, 1, 7, .extra_below = 1},
};

static thin_status describe_rounding(const thin_sweep_options *settings, sweep_problem *problem) {
  if ((size_t)settings->dtype < COUNT_OF(grids)) problem->grid = grids[settings->dtype];
  if (problem->grid.largest == 0 && settings->dtype && settings->dtype != THIN_F32)
    return FAIL(THIN_INVALID, "options.dtype is %d, which is no weight's type", (int)settings->dtype);
  if (!settings->scale) return THIN_OK;
  if (problem->grid.largest == 0)
    return FAIL(THIN_INVALID, "scale needs a type to round to, in options.dtype");
  const thin_tensor *weight = &problem->ranks.weight;
  TRY(check_vector(settings->scale, "scale", THIN_F32, weight->shape[0]));
  TRY(check_apart(weight, "weight", settings->scale, "scale"));
  problem->row_scales = settings->scale->data;
  problem->row_scale_stride = settings->scale->strides[0];
  return check_apart(&problem->errors, "errors", settings->scale, "scale");
}

static thin_status check_operands(const thin_tensor *weight, const thin_tensor *factor,
                                  const thin_tensor *errors) {
  TRY(check_tensor(weight, "weight", 2, DTYPE_BIT(THIN_F32)));
  int64_t rows = weight->shape[0], columns = weight->shape[1];
  if (columns > THIN_MAX_SWEEP_COLUMNS) {
    return FAIL(THIN_INVALID, "weight has %" PRId64 " columns, and one sweep takes up to %d", columns,
                THIN_MAX_SWEEP_COLUMNS);
  }
  TRY(check_matrix(factor, "factor", THIN_F32, columns, columns));
  TRY(check_matrix(errors, "errors", THIN_F32, rows, columns));
  TRY(check_writable(weight, "weight"));
  TRY(check_writable(errors, "errors"));
  TRY(check_apart(weight, "weight", factor, "factor"));
  TRY(check_apart(errors, "errors", factor, "factor"));
  return check_apart(errors, "errors", weight, "weight");
}

thin_status thin_sparsegpt_sweep(const thin_context *context, const thin_tensor *weight,
                                 const thin_tensor *factor, const thin_tensor *errors,
                                 const thin_sweep_options *options, const thin_call *call) {
  thin_sweep_options settings;
  TRY(READ_STRUCT(&settings, options));
  TRY(check_context(context));
  TRY(check_operands(weight, factor, errors));
  sweep_problem problem = {.factor = *factor, .errors = *errors};
  thin_prune_options pattern = {.pattern = settings.pattern,
                                .sparsity = settings.sparsity,
                                .kept = settings.kept,
                                .group = settings.group};
  TRY(describe_ranking(weight, &pattern, &problem.ranks));
  TRY(describe_rounding(&settings, &problem));
  problem.ranks.scales = factor->data;
  problem.ranks.scale_stride = weight->shape[1] > 1 ? factor->strides[0] + factor->strides[1] : 0;
  problem.ranks.divides = true;
  return dispatch(&prune_sweep_table, context, THIN_F32, tensor_is_empty(weight) ? NULL : &problem, call);
}
