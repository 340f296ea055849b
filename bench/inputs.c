/* The linear cases with a dense weight and 2:4 inputs. Their times include the pass that prunes. */
#include "linear.h"

thin_status make_input_operands(linear_operands *c, const bench_case *shape, thin_tensor *pruned_x) {
  bench *run = c->run;
  const thin_dtype value_dtype = c->format.value_dtype;
  TRY(case_grid_matrix(run, shape->out, shape->in, value_dtype, &c->weight));
  TRY(case_grid_matrix(run, shape->tokens, shape->in, value_dtype, &c->x));
  c->values = c->weight;
  if (value_dtype) TRY(case_quantize(run, &c->weight, value_dtype, &c->values, &c->scale));
  TRY(case_copies(run, &c->values, &c->packed.data, &c->copy_bytes, &c->copies));
  c->packed.bytes = c->copy_bytes;

  const size_t token_bytes = (size_t)(shape->tokens * dtype_bytes(run->dtype));
  c->y = thin_matrix(NULL, run->dtype, shape->tokens, shape->out);
  *pruned_x = c->x;
  TRY(case_allocate(run, token_bytes * (size_t)shape->out, &c->y.data));
  TRY(case_allocate(run, token_bytes * (size_t)shape->in, &pruned_x->data));
  return thin_prune(run->context, &c->x, pruned_x, NULL, NULL);
}

thin_status multiply_inputs(void *product, int64_t copy) {
  const sparse_call *p = product;
  const linear_operands *c = p->operands;
  thin_tensor weight = c->values;
  weight.data = packed_copy(c, copy).data;
  const thin_sparse_input_options options = {sizeof options,
                                             .weight_scale = c->format.value_dtype ? &c->scale : NULL,
                                             .fast_accumulation = c->format.x == X_PRUNED_ACCUMULATED_FAST};
  return thin_sparse_input_linear(c->run->context, &c->x, &weight, &c->y, &options, &p->call);
}

#define OPERATION(name, ...)                                                      \
  static thin_status run_##name(bench *run, const bench_case *shape) {            \
    return run_linear_format(run, shape, (linear_format){THIN_2_4, __VA_ARGS__}); \
  }                                                                               \
  const bench_operation name##_operation = {#name, run_##name};

OPERATION(inputs, 0, X_PRUNED)
OPERATION(inputs_fp8, THIN_F8_E4M3, X_PRUNED_ACCUMULATED_FAST)
OPERATION(inputs_fp8_promoted, THIN_F8_E4M3, X_PRUNED)
