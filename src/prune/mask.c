/* thin_prune by score: check, choose, launch. */
#include "core/dtype.h"
#include "core/status.h"
#include "core/tensor.h"
#include "prune/prune.h"
#include "prune/ranking.h"

static const kernel *const files[] = {prune_sm80_masks, prune_plain_masks, NULL};

const kernel_table prune_mask_table = {"prune_by_score", files};

bool needs_scores(const thin_prune_options *settings) {
  return settings->pattern == THIN_N_M || settings->pattern == THIN_UNSTRUCTURED || settings->column_scales ||
         settings->is_per_row || settings->kept || settings->group;
}

thin_status prune_by_score(const thin_context *context, const thin_tensor *weight, const thin_tensor *pruned,
                           const thin_prune_options *settings, const thin_call *call) {
  mask_problem problem = {.pruned = *pruned};
  TRY(describe_ranking(weight, settings, &problem.ranks));
  if (settings->column_scales) {
    TRY(check_vector(settings->column_scales, "column_scales", THIN_F32, weight->shape[1]));
    TRY(check_apart(pruned, "pruned", settings->column_scales, "column_scales"));
    problem.ranks.scales = settings->column_scales->data;
    problem.ranks.scale_stride = settings->column_scales->strides[0];
  }
  return dispatch(&prune_mask_table, context, weight->dtype, tensor_is_empty(weight) ? NULL : &problem, call);
}
