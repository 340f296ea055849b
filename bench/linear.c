/* One case of a sparse linear layer, beside the dense product of the same numbers. */
#include <fnmatch.h>

#include "product_check.h"
#include "report.h"

enum { MAX_KERNELS = 256, COPY_ALIGNMENT = 256 };

typedef struct {
  bench *run;
  thin_pattern pattern;
  thin_tensor x, y, weight;
  thin_packed packed; /* the first of the copies */
  size_t copy_bytes;
  int64_t copies;
  dense_product dense;
  product_check check;
} linear_case;

typedef struct {
  const linear_case *operands;
  thin_call call;
} sparse_product;

static thin_packed packed_copy(const linear_case *c, int64_t copy) {
  thin_packed packed = c->packed;
  packed.data = (char *)packed.data + (size_t)copy * c->copy_bytes;
  return packed;
}

static thin_status multiply(void *product, int64_t copy) {
  const sparse_product *p = product;
  thin_packed weight = packed_copy(p->operands, copy);
  return thin_linear(p->operands->run->context, &p->operands->x, &weight, &p->operands->y, NULL, &p->call);
}

static thin_status prune(const linear_case *c, double density) {
  thin_prune_options options = {sizeof options, c->pattern,
                                .sparsity = c->pattern == THIN_2_4 ? 0 : 1 - density};
  thin_plan plan = {.size = sizeof plan};
  TRY(thin_prune(c->run->context, &c->weight, &c->weight, &options,
                 &(thin_call){sizeof(thin_call), .plan = &plan}));
  thin_call call = {sizeof call, .workspace_bytes = plan.workspace_bytes};
  TRY(case_allocate(c->run, plan.workspace_bytes, &call.workspace));
  return thin_prune(c->run->context, &c->weight, &c->weight, &options, &call);
}

static thin_status make_operands(linear_case *c, const bench_case *shape) {
  bench *run = c->run;
  TRY(case_random_matrix(run, shape->out, shape->in, &c->weight));
  TRY(case_random_matrix(run, shape->tokens, shape->in, &c->x));
  c->y = thin_matrix(NULL, run->dtype, shape->tokens, shape->out);
  TRY(case_allocate(run, (size_t)(shape->tokens * shape->out * dtype_bytes(run->dtype)), &c->y.data));
  TRY(prune(c, shape->density));

  c->packed = (thin_packed){.size = sizeof c->packed, .pattern = c->pattern};
  TRY(thin_pack(run->context, &c->weight, &c->packed, NULL));
  c->copy_bytes = (size_t)round_up((int64_t)c->packed.bytes, COPY_ALIGNMENT);
  c->copies = cold_copies(run, c->copy_bytes);
  TRY(case_allocate(run, (size_t)c->copies * c->copy_bytes, &c->packed.data));
  for (int64_t copy = 0; copy < c->copies; copy++) {
    thin_packed packed = packed_copy(c, copy);
    TRY(thin_pack(run->context, &c->weight, &packed, NULL));
  }
  return product_check_open(&c->check, run, &c->x, &c->weight);
}

static thin_status make_dense(linear_case *c, contender *dense) {
  bench *run = c->run;
  size_t bytes = (size_t)(c->weight.shape[0] * c->weight.shape[1] * dtype_bytes(run->dtype));
  size_t copy_bytes = (size_t)round_up((int64_t)bytes, COPY_ALIGNMENT);
  *dense =
      (contender){.call = run->dense->multiply, .state = &c->dense, .copies = cold_copies(run, copy_bytes)};
  void *weights = c->weight.data;
  if (dense->copies > 1) {
    TRY(case_allocate(run, (size_t)dense->copies * copy_bytes, &weights));
    for (int64_t copy = 0; copy < dense->copies; copy++) {
      TRY(device_copy(run->context, (char *)weights + (size_t)copy * copy_bytes, c->weight.data, bytes));
    }
  }
  c->dense = (dense_product){
      .library = run->dense, .x = c->x, .y = c->y, .weights = weights, .copy_bytes = copy_bytes};
  return run->dense->prepare ? run->dense->prepare(&c->dense, dense->copies) : THIN_OK;
}

/* A null kernel means the automatic choice. */
static thin_status make_sparse(const linear_case *c, const char *kernel, sparse_product *product) {
  thin_plan plan = {.size = sizeof plan};
  *product = (sparse_product){
      c, {.size = sizeof(thin_call), .stream = c->run->stream, .kernel = kernel, .plan = &plan}};
  thin_status status = multiply(product, 0);
  product->call.plan = NULL;
  TRY(status);
  product->call.kernel = plan.kernel;
  product->call.workspace_bytes = plan.workspace_bytes;
  return case_allocate(c->run, plan.workspace_bytes, &product->call.workspace);
}

static thin_status choose_kernels(const linear_case *c, sparse_product *products, size_t *count) {
  const char *pattern = c->run->kernel_pattern, *name, *operation;
  if (!pattern) return make_sparse(c, NULL, &products[(*count)++]);
  set_error_message("no linear kernel matches '%s'; `thinmat info` lists them", pattern);
  for (size_t at = 0; *count < MAX_KERNELS && (name = thin_kernel_name(c->run->context, at, &operation));
       at++) {
    if (strcmp(operation, c->pattern == THIN_2_4 ? "linear" : "block_matmul") != 0 ||
        fnmatch(pattern, name, 0) != 0)
      continue;
    thin_status status = make_sparse(c, name, &products[*count]);
    if (status != THIN_UNSUPPORTED) TRY(status);
    *count += status == THIN_OK;
  }
  return *count > 0 ? THIN_OK : THIN_UNSUPPORTED;
}

static thin_status measure(linear_case *c, const bench_case *shape) {
  bench *run = c->run;
  sparse_product products[MAX_KERNELS];
  contender contenders[MAX_KERNELS + 1] = {0};
  double errors[MAX_KERNELS];
  size_t count = 0;
  TRY(make_operands(c, shape));
  TRY(choose_kernels(c, products, &count));
  for (size_t at = 0; at < count; at++) {
    contenders[at] = (contender){.call = multiply, .state = &products[at], .copies = c->copies};
    TRY(product_check_run(&c->check, &contenders[at], &c->y, &errors[at]));
  }
  if (run->dense) TRY(make_dense(c, &contenders[count]));
  TRY(time_contenders(run, contenders, count + (run->dense != NULL)));

  double tokens = (double)shape->tokens, out = (double)shape->out, in = (double)shape->in;
  for (size_t at = 0; at < count; at++) {
    report_row(
        run, &(measurement){.shape = shape,
                            .kernel = products[at].call.kernel,
                            .error = errors[at],
                            .sparse = &contenders[at],
                            .dense = run->dense ? &contenders[count] : NULL,
                            .bytes = (double)c->packed.bytes + tokens * (in + out) * dtype_bytes(run->dtype),
                            .multiply_adds = tokens * out * in * shape->density});
  }
  return THIN_OK;
}

thin_status run_linear_case(bench *run, const bench_case *shape, thin_pattern pattern) {
  linear_case c = {.run = run, .pattern = pattern};
  thin_status status = measure(&c, shape);
  if (run->dense && run->dense->release) run->dense->release(&c.dense);
  product_check_close(&c.check);
  return status;
}

static thin_status run_case(bench *run, const bench_case *shape) {
  return run_linear_case(run, shape, THIN_2_4);
}

const bench_operation linear_operation = {"linear", run_case};
