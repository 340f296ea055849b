/* The operands of a linear case, plain or grouped, in any format. */
#include "linear.h"
#include "reference/numbers.h"

thin_packed packed_copy(const linear_operands *c, int64_t copy) {
  thin_packed packed = c->packed;
  packed.data = (char *)packed.data + (size_t)copy * c->copy_bytes;
  return packed;
}

static thin_status pack(const linear_operands *c, thin_packed *packed) {
  if (!c->format.value_dtype) return thin_pack(c->run->context, &c->weight, packed, NULL);
  return thin_pack_quantized(c->run->context, &c->values, &c->scale, packed, NULL);
}

static thin_status prune(const linear_operands *c, double density) {
  thin_prune_options options = {sizeof options, c->format.pattern,
                                .sparsity = c->format.pattern == THIN_2_4 ? 0 : 1 - density};
  thin_plan plan = {.size = sizeof plan};
  TRY(thin_prune(c->run->context, &c->weight, &c->weight, &options,
                 &(thin_call){sizeof(thin_call), .plan = &plan}));
  thin_call call = {sizeof call, .workspace_bytes = plan.workspace_bytes};
  TRY(case_allocate(c->run, plan.workspace_bytes, &call.workspace));
  return thin_prune(c->run->context, &c->weight, &c->weight, &options, &call);
}

static thin_status make_weight(linear_operands *c, const bench_case *shape) {
  const thin_dtype value_dtype = c->format.value_dtype;
  if (value_dtype == THIN_I4)
    return case_int4_weight(c->run, shape->out, shape->in, &c->weight, &c->values, &c->scale);
  TRY(case_grid_matrix(c->run, shape->out, shape->in, value_dtype, &c->weight));
  TRY(prune(c, shape->density));
  return value_dtype ? case_quantize(c->run, &c->weight, value_dtype, &c->values, &c->scale) : THIN_OK;
}

thin_status make_linear_operands(linear_operands *c, const bench_case *shape) {
  bench *run = c->run;
  thin_dtype value_dtype = c->format.value_dtype;
  bool quantizes_x = c->format.x != X_16_BIT;
  bench_case stacked = *shape;
  stacked.out *= larger(c->experts, 1);
  TRY(make_weight(c, &stacked));
  TRY(case_grid_matrix(run, shape->tokens, shape->in, quantizes_x ? value_dtype : 0, &c->x));
  c->y = thin_matrix(NULL, run->dtype, shape->tokens, shape->out);
  TRY(case_allocate(run, (size_t)(shape->tokens * shape->out * dtype_bytes(run->dtype)), &c->y.data));
  if (c->format.x == X_8_BIT) TRY(case_quantize(run, &c->x, value_dtype, &c->x_values, &c->x_scale));

  c->packed = (thin_packed){.size = sizeof c->packed,
                            .pattern = c->format.pattern,
                            .dtype = run->dtype,
                            .quantizes_x = quantizes_x,
                            .group_size = value_dtype == THIN_I4 ? INT4_GROUP_SIZE : 0,
                            .experts = c->experts};
  TRY(pack(c, &c->packed));
  c->copy_bytes = (size_t)round_up((int64_t)c->packed.bytes, COPY_ALIGNMENT);
  c->copies = cold_copies(run, c->experts ? c->copy_bytes / c->experts * c->busy_experts : c->copy_bytes);
  TRY(case_allocate(run, (size_t)c->copies * c->copy_bytes, &c->packed.data));
  for (int64_t copy = 0; copy < c->copies; copy++) {
    thin_packed packed = packed_copy(c, copy);
    TRY(pack(c, &packed));
  }
  return THIN_OK;
}

double looseness_of(const linear_operands *c) {
  const bool is_fp8 = c->format.x != X_16_BIT && c->format.value_dtype == THIN_F8_E4M3;
  return is_fp8 && c->run->context->cuda ? FP8_SUM_LOOSENESS : 1;
}

measurement least_work(const linear_operands *c, const bench_case *shape) {
  const double tokens = (double)c->x.shape[0], out = (double)shape->out, in = (double)shape->in;
  const double element = dtype_bytes(c->run->dtype), x_bytes = c->format.x == X_8_BIT ? 1 : element;
  const double read = c->experts ? (double)c->busy_experts / (double)c->experts : 1;
  const bool is_8_bit = c->format.value_dtype && c->format.x != X_16_BIT;
  const double work = is_8_bit && c->run->context->cuda ? 0.5 : 1; /* 8-bit products run twice as fast */
  return (measurement){shape,
                       .bytes = read * (double)c->packed.bytes + tokens * (in * x_bytes + out * element),
                       .multiply_adds = tokens * out * in * shape->density * work};
}
