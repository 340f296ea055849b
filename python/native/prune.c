/* Bindings for pruning, and for SparseGPT's sweep. */
#include "binding.h"

typedef struct {
  thin_tensor weight, output, factor, scales;
  thin_prune_options mask;
  thin_sweep_options sweep;
} prune_operands;

/* From the five operands that both start with: weight, output, (pattern, kept, group), sparsity, and scales
 * or None. */
static bool read_operands(python_call *call, PyObject *const *operands, prune_operands *given) {
  int64_t pattern[3];
  double sparsity;
  const thin_tensor *scales;
  if (!read_tensor(call, operands[0], "weight", &given->weight) ||
      !read_tensor(call, operands[1], "output", &given->output) || !read_integers(operands[2], pattern, 3) ||
      !read_double(operands[3], &sparsity) ||
      !read_optional_tensor(call, operands[4], "scales", &given->scales, &scales)) {
    return false;
  }
  given->mask = (thin_prune_options){.size = sizeof given->mask,
                                     .pattern = (thin_pattern)pattern[0],
                                     .kept = (int32_t)pattern[1],
                                     .group = (int32_t)pattern[2],
                                     .sparsity = sparsity,
                                     .column_scales = scales};
  return true;
}

static thin_status call_prune(const thin_context *context, void *operands, const thin_call *call) {
  prune_operands *given = operands;
  return thin_prune(context, &given->weight, &given->output, &given->mask, call);
}

static thin_status call_sweep(const thin_context *context, void *operands, const thin_call *call) {
  prune_operands *given = operands;
  return thin_sparsegpt_sweep(context, &given->weight, &given->factor, &given->output, &given->sweep, call);
}

/* (the five, whether each row is ranked alone) */
OPERATION(prune, 6) {
  prune_operands given;
  int64_t is_per_row;
  if (!read_operands(call, operands, &given) || !read_integer(operands[5], &is_per_row)) return NULL;
  given.mask.is_per_row = is_per_row != 0;
  return run_operation(call, call_prune, &given);
}

/* (the five, factor, type to round to) */
OPERATION(sparsegpt_sweep, 7) {
  prune_operands given;
  int64_t dtype;
  if (!read_operands(call, operands, &given) || !read_tensor(call, operands[5], "factor", &given.factor) ||
      !read_integer(operands[6], &dtype)) {
    return NULL;
  }
  given.sweep = (thin_sweep_options){.size = sizeof given.sweep,
                                     .pattern = given.mask.pattern,
                                     .dtype = (thin_dtype)dtype,
                                     .sparsity = given.mask.sparsity,
                                     .kept = given.mask.kept,
                                     .group = given.mask.group,
                                     .scale = given.mask.column_scales};
  return run_operation(call, call_sweep, &given);
}

PyMethodDef prune_methods[] = {METHOD(prune), METHOD(sparsegpt_sweep), {0}};
