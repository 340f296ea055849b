/* Bindings for pruning, and for masks. Pruning and SparseGPT's sweep start with (weight, output, (pattern,
 * kept, group), sparsity, scales or None). */
#include "binding.h"

static thin_prune_options take_pattern(python_call *call) {
  int64_t pattern[3];
  read_integers(call, take(call), pattern, 3);
  const double sparsity = take_double(call);
  return (thin_prune_options){sizeof(thin_prune_options),  (thin_pattern)pattern[0],
                              .kept = (int32_t)pattern[1], .group = (int32_t)pattern[2],
                              .sparsity = sparsity,        .column_scales = take_tensor(call, "scales")};
}

OPERATION(prune) {
  const thin_tensor *weight = take_tensor(call, "weight"), *output = take_tensor(call, "output");
  thin_prune_options options = take_pattern(call);
  options.is_per_row = take_integer(call) != 0;
  RUN(thin_prune, weight, output, &options);
  return kernel_of(call);
}

OPERATION(sparsegpt_sweep) {
  const thin_tensor *weight = take_tensor(call, "weight"), *errors = take_tensor(call, "output");
  const thin_prune_options mask = take_pattern(call);
  const thin_tensor *factor = take_tensor(call, "factor");
  const thin_sweep_options options = {sizeof options,    mask.pattern, (thin_dtype)take_integer(call),
                                      mask.sparsity,     mask.kept,    mask.group,
                                      mask.column_scales};
  RUN(thin_sparsegpt_sweep, weight, factor, errors, &options);
  return kernel_of(call);
}

OPERATION(apply_mask) {
  const thin_tensor *matrix = take_tensor(call, "matrix"), *mask = take_tensor(call, "mask");
  RUN(thin_apply_mask, matrix, mask);
  return kernel_of(call);
}

PyMethodDef prune_methods[] = {METHOD(prune), METHOD(sparsegpt_sweep), METHOD(apply_mask), {0}};
