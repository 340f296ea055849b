/* One case of a sparse linear layer, beside the dense product of the same numbers. */
#include "linear.h"

#include "cuda/host/device.h"
#include "product_check.h"
#include "reference/numbers.h"
#include "report.h"

typedef struct {
  bench *run;
  linear_format format;
  thin_tensor x, y, weight;
  thin_tensor values, scale, x_values, x_scale; /* the same, quantised */
  thin_packed packed;                           /* the first of the copies */
  size_t copy_bytes;
  int64_t copies;
  dense_product dense, dense_fp8;
  product_check check;
} linear_case;

static thin_packed packed_copy(const linear_case *c, int64_t copy) {
  thin_packed packed = c->packed;
  packed.data = (char *)packed.data + (size_t)copy * c->copy_bytes;
  return packed;
}

static thin_status multiply(void *product, int64_t copy) {
  const sparse_call *p = product;
  const linear_case *c = p->operands;
  thin_packed weight = packed_copy(c, copy);
  thin_linear_options options = {sizeof options, .x_scale = c->format.x == X_8_BIT ? &c->x_scale : NULL};
  return thin_linear(c->run->context, options.x_scale ? &c->x_values : &c->x, &weight, &c->y, &options,
                     &p->call);
}

static thin_status pack(const linear_case *c, thin_packed *packed) {
  if (!c->format.value_dtype) return thin_pack(c->run->context, &c->weight, packed, NULL);
  return thin_pack_quantized(c->run->context, &c->values, &c->scale, packed, NULL);
}

static thin_status prune(const linear_case *c, double density) {
  thin_prune_options options = {sizeof options, c->format.pattern,
                                .sparsity = c->format.pattern == THIN_2_4 ? 0 : 1 - density};
  thin_plan plan = {.size = sizeof plan};
  TRY(thin_prune(c->run->context, &c->weight, &c->weight, &options,
                 &(thin_call){sizeof(thin_call), .plan = &plan}));
  thin_call call = {sizeof call, .workspace_bytes = plan.workspace_bytes};
  TRY(case_allocate(c->run, plan.workspace_bytes, &call.workspace));
  return thin_prune(c->run->context, &c->weight, &c->weight, &options, &call);
}

static thin_status make_weight(linear_case *c, const bench_case *shape) {
  const thin_dtype value_dtype = c->format.value_dtype;
  if (value_dtype == THIN_I4)
    return case_int4_weight(c->run, shape->out, shape->in, &c->weight, &c->values, &c->scale);
  TRY(case_grid_matrix(c->run, shape->out, shape->in, value_dtype, &c->weight));
  TRY(prune(c, shape->density));
  return value_dtype ? case_quantize(c->run, &c->weight, value_dtype, &c->values, &c->scale) : THIN_OK;
}

static thin_status make_operands(linear_case *c, const bench_case *shape) {
  bench *run = c->run;
  thin_dtype value_dtype = c->format.value_dtype;
  bool quantizes_x = c->format.x != X_16_BIT;
  TRY(make_weight(c, shape));
  TRY(case_grid_matrix(run, shape->tokens, shape->in, quantizes_x ? value_dtype : 0, &c->x));
  c->y = thin_matrix(NULL, run->dtype, shape->tokens, shape->out);
  TRY(case_allocate(run, (size_t)(shape->tokens * shape->out * dtype_bytes(run->dtype)), &c->y.data));
  if (c->format.x == X_8_BIT) TRY(case_quantize(run, &c->x, value_dtype, &c->x_values, &c->x_scale));

  c->packed = (thin_packed){.size = sizeof c->packed,
                            .pattern = c->format.pattern,
                            .dtype = run->dtype,
                            .quantizes_x = quantizes_x,
                            .group_size = value_dtype == THIN_I4 ? INT4_GROUP_SIZE : 0};
  TRY(pack(c, &c->packed));
  c->copy_bytes = (size_t)round_up((int64_t)c->packed.bytes, COPY_ALIGNMENT);
  c->copies = cold_copies(run, c->copy_bytes);
  TRY(case_allocate(run, (size_t)c->copies * c->copy_bytes, &c->packed.data));
  for (int64_t copy = 0; copy < c->copies; copy++) {
    thin_packed packed = packed_copy(c, copy);
    TRY(pack(c, &packed));
  }
  TRY(product_check_open(&c->check, run, &c->x, &c->weight));
  if (quantizes_x && value_dtype == THIN_F8_E4M3 && run->context->cuda)
    c->check.looseness = FP8_SUM_LOOSENESS;
  return THIN_OK;
}

static thin_status make_dense(linear_case *c, thin_tensor x, thin_tensor weight, dense_product *product,
                              contender *dense) {
  bench *run = c->run;
  void *weights;
  *dense = (contender){.call = run->dense->multiply, .state = product};
  *product = (dense_product){.library = run->dense, .x = x, .y = c->y};
  TRY(case_copies(run, &weight, &weights, &product->copy_bytes, &dense->copies));
  product->weights = weights;
  return run->dense->prepare ? run->dense->prepare(product, dense->copies) : THIN_OK;
}

/* cuBLASLt has fp8 from sm_89, for sizes that are multiples of 16. Its x is fp8 already. */
static bool has_dense_fp8(const linear_case *c) {
  const cuda_device *gpu = c->run->context->cuda;
  return c->format.value_dtype && c->run->dense && gpu && 10 * gpu->major + gpu->minor >= 89 &&
         c->weight.shape[0] % 16 == 0 && c->weight.shape[1] % 16 == 0;
}

static thin_status make_dense_fp8(linear_case *c, contender *dense) {
  thin_tensor x, weight, unused;
  TRY(case_quantize(c->run, &c->x, THIN_F8_E4M3, &x, &unused));
  TRY(case_quantize(c->run, &c->weight, THIN_F8_E4M3, &weight, &unused));
  return make_dense(c, x, weight, &c->dense_fp8, dense);
}

static const char *operation_of(linear_format format) {
  if (format.value_dtype == THIN_I4) return "linear_w4";
  if (format.value_dtype) return format.x == X_16_BIT ? "linear_w8" : "linear_w8a8";
  return format.pattern == THIN_2_4 ? "linear" : "block_matmul";
}

static thin_status measure(linear_case *c, const bench_case *shape) {
  bench *run = c->run;
  kernel_choice ours;
  TRY(make_operands(c, shape));
  TRY(choose_kernels(run, operation_of(c->format), (contender){multiply, c, .copies = c->copies}, &ours));
  for (size_t at = 0; at < ours.count; at++)
    TRY(product_check_run(&c->check, &ours.contenders[at], &c->y, &ours.errors[at]));
  contender *dense = run->dense ? &ours.contenders[ours.count] : NULL,
            *dense_fp8 = has_dense_fp8(c) ? dense + 1 : NULL;
  if (dense) TRY(make_dense(c, c->x, c->weight, &c->dense, dense));
  if (dense_fp8) TRY(make_dense_fp8(c, dense_fp8));
  TRY(time_contenders(run, ours.contenders, ours.count + (dense != NULL) + (dense_fp8 != NULL)));

  double tokens = (double)shape->tokens, out = (double)shape->out, in = (double)shape->in;
  double x_bytes = c->format.x == X_8_BIT ? 1 : dtype_bytes(run->dtype);
  double work =
      c->format.x != X_16_BIT && run->context->cuda ? 0.5 : 1; /* 8-bit products run twice as fast */
  const double bytes = (double)c->packed.bytes + tokens * (in * x_bytes + out * dtype_bytes(run->dtype));
  report_kernels(run, &ours,
                 (measurement){shape, .dense = dense, .dense_fp8 = dense_fp8, .bytes = bytes,
                               .multiply_adds = tokens * out * in * shape->density * work});
  return THIN_OK;
}

thin_status run_linear_format(bench *run, const bench_case *shape, linear_format format) {
  linear_case c = {.run = run, .format = format};
  thin_status status = measure(&c, shape);
  if (run->dense && run->dense->release) {
    run->dense->release(&c.dense);
    run->dense->release(&c.dense_fp8);
  }
  product_check_close(&c.check);
  return status;
}

thin_status run_linear_case(bench *run, const bench_case *shape, thin_pattern pattern) {
  return run_linear_format(run, shape, (linear_format){.pattern = pattern});
}

static thin_status run_case(bench *run, const bench_case *shape) {
  return run_linear_case(run, shape, THIN_2_4);
}

const bench_operation linear_operation = {"linear", run_case};
