/* One case of a sparse linear layer, beside the dense product of the same numbers. */
#include "linear.h"

#include "cuda/host/device.h"
#include "product_check.h"
#include "report.h"

typedef struct {
  linear_operands operands;
  dense_product dense, dense_fp8;
  product_check check;
} linear_case;

static thin_status multiply(void *product, int64_t copy) {
  const sparse_call *p = product;
  const linear_operands *c = p->operands;
  thin_packed weight = packed_copy(c, copy);
  thin_linear_options options = {sizeof options, .x_scale = c->format.x == X_8_BIT ? &c->x_scale : NULL};
  return thin_linear(c->run->context, options.x_scale ? &c->x_values : &c->x, &weight, &c->y, &options,
                     &p->call);
}

static thin_status make_dense(const linear_operands *c, thin_tensor x, thin_tensor weight,
                              dense_product *product, contender *dense) {
  bench *run = c->run;
  void *weights;
  *dense = (contender){.call = run->dense->multiply, .state = product};
  *product = (dense_product){.library = run->dense, .x = x, .y = c->y};
  TRY(case_copies(run, &weight, &weights, &product->copy_bytes, &dense->copies));
  product->weights = weights;
  return run->dense->prepare ? run->dense->prepare(product, dense->copies) : THIN_OK;
}

/* cuBLASLt has fp8 from sm_89, for sizes that are multiples of 16. Its x is fp8 already. */
static bool has_dense_fp8(const linear_operands *c) {
  const cuda_device *gpu = c->run->context->cuda;
  return c->format.value_dtype && c->run->dense && gpu && 10 * gpu->major + gpu->minor >= 89 &&
         c->weight.shape[0] % 16 == 0 && c->weight.shape[1] % 16 == 0;
}

static thin_status make_dense_fp8(const linear_operands *c, dense_product *product, contender *dense) {
  thin_tensor x, weight, unused;
  TRY(case_quantize(c->run, &c->x, THIN_F8_E4M3, &x, &unused));
  TRY(case_quantize(c->run, &c->weight, THIN_F8_E4M3, &weight, &unused));
  return make_dense(c, x, weight, product, dense);
}

static const char *operation_of(linear_format format) {
  if (prunes_x(format)) return "sparse_input_linear";
  if (format.value_dtype == THIN_I4) return "linear_w4";
  if (format.value_dtype) return format.x == X_16_BIT ? "linear_w8" : "linear_w8a8";
  return format.pattern == THIN_2_4 ? "linear" : "block_matmul";
}

static thin_status measure(linear_case *state, const bench_case *shape) {
  linear_operands *c = &state->operands;
  bench *run = c->run;
  kernel_choice ours;
  const bool is_x_pruned = prunes_x(c->format);
  thin_tensor pruned_x;
  TRY(is_x_pruned ? make_input_operands(c, shape, &pruned_x) : make_linear_operands(c, shape));
  TRY(product_check_open(&state->check, run, is_x_pruned ? &pruned_x : &c->x, &c->weight));
  state->check.looseness = looseness_of(c);
  TRY(choose_kernels(run, operation_of(c->format),
                     (contender){is_x_pruned ? multiply_inputs : multiply, c, .copies = c->copies}, &ours));
  for (size_t at = 0; at < ours.count; at++)
    TRY(product_check_run(&state->check, &ours.contenders[at], &c->y, &ours.errors[at]));
  contender *dense = run->dense ? &ours.contenders[ours.count] : NULL,
            *dense_fp8 = has_dense_fp8(c) ? dense + 1 : NULL;
  if (dense) TRY(make_dense(c, c->x, c->weight, &state->dense, dense));
  if (dense_fp8) TRY(make_dense_fp8(c, &state->dense_fp8, dense_fp8));
  TRY(time_contenders(run, ours.contenders, ours.count + (dense != NULL) + (dense_fp8 != NULL)));

  measurement model = least_work(c, shape);
  model.dense = dense;
  model.dense_fp8 = dense_fp8;
  report_kernels(run, &ours, model);
  return THIN_OK;
}

thin_status run_linear_format(bench *run, const bench_case *shape, linear_format format) {
  linear_case c = {.operands = {run, .format = format}};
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
