/* Bindings for pruning by score, and for SparseGPT's sweep. */
#include "binding.h"

typedef struct {
  thin_tensor weight, output, factor, scales;
  thin_prune_options mask;
  thin_sweep_options sweep;
} prune_operands;

/* From the five arguments that both start with: weight, output, (pattern, kept, group), sparsity, and scales
 * or None. */
static bool read_operands(PyObject *const *own, prune_operands *given) {
  int64_t pattern[3];
  const thin_tensor *scales;
  if (!read_tensor(own[0], &given->weight) || !read_tensor(own[1], &given->output) ||
      !read_integers(own[2], pattern, 3) || !read_optional_tensor(own[4], &given->scales, &scales)) {
    return false;
  }
  given->mask = (thin_prune_options){.size = sizeof given->mask,
                                     .pattern = (thin_pattern)pattern[0],
                                     .kept = (int32_t)pattern[1],
                                     .group = (int32_t)pattern[2],
                                     .sparsity = PyFloat_AsDouble(own[3]),
                                     .column_scales = scales};
  return !PyErr_Occurred();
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
BINDING(prune_by_score) {
  PyObject *const *own = arguments + CALL_ARGUMENTS;
  prune_operands given;
  int64_t is_per_row;
  if (!expect_arguments(count, CALL_ARGUMENTS + 6) || !read_operands(own, &given) ||
      !read_integer(own[5], &is_per_row)) {
    return NULL;
  }
  given.mask.is_per_row = is_per_row != 0;
  return run_operation(arguments, call_prune, &given);
}

/* (the five, factor, type to round to) */
BINDING(sparsegpt_sweep) {
  PyObject *const *own = arguments + CALL_ARGUMENTS;
  prune_operands given;
  int64_t dtype;
  if (!expect_arguments(count, CALL_ARGUMENTS + 7) || !read_operands(own, &given) ||
      !read_tensor(own[5], &given.factor) || !read_integer(own[6], &dtype)) {
    return NULL;
  }
  given.sweep = (thin_sweep_options){.size = sizeof given.sweep,
                                     .pattern = given.mask.pattern,
                                     .dtype = (thin_dtype)dtype,
                                     .sparsity = given.mask.sparsity,
                                     .kept = given.mask.kept,
                                     .group = given.mask.group,
                                     .scale = given.mask.column_scales};
  return run_operation(arguments, call_sweep, &given);
}

PyMethodDef prune_methods[] = {
    METHOD("prune_by_score", prune_by_score),
    METHOD("sparsegpt_sweep", sparsegpt_sweep),
    {0},
};
