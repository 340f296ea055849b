/* The kernels of a 2:4 training layer, beside the dense products of the same numbers.
 *
 * A step has three products: y, the gradient of x, and the gradient of the weight, which is dense for both
 * contenders. Every dense product gets its operands already in the order that the dense library likes best.
 */
#include <stdlib.h>

#include "cpu/cpu.h"
#include "product_check.h"
#include "reference/greedy.h"
#include "reference/numbers.h"
#include "report.h"

enum { FORWARD, X_GRADIENT, WEIGHT_GRADIENT, PRODUCTS };

typedef struct {
  bench *run;
  int sparse_products, dense_products; /* the leading ones that each contender computes */
  int orientations;
  thin_tensor weight; /* the first of the copies */
  size_t copy_bytes;
  int64_t copies;
  thin_packed packed[2];
  thin_tensor pruned[2]; /* the pruned weight and its transpose, unpacked */
  thin_call calls[2];
  dense_product dense[PRODUCTS];
  char *host; /* room for three matrices of the weight's size */
} training_case;

static size_t bytes_of(const thin_tensor *matrix) {
  return (size_t)(matrix->shape[0] * matrix->shape[1] * dtype_bytes(matrix->dtype));
}

static thin_status allocate_matrix(bench *run, int64_t rows, int64_t columns, thin_tensor *matrix) {
  *matrix = thin_matrix(NULL, run->dtype, rows, columns);
  return case_allocate(run, bytes_of(matrix), &matrix->data);
}

/* ---- The contenders ---- */

static thin_status prune(training_case *c, int64_t copy, thin_plan *plan) {
  thin_tensor weight = c->weight;
  weight.data = (char *)weight.data + (size_t)copy * c->copy_bytes;
  thin_call call = {.size = sizeof call, .stream = c->run->stream, .plan = plan};
  return thin_prune_and_pack(c->run->context, &weight, &c->packed[0],
                             c->orientations == 2 ? &c->packed[1] : NULL, NULL, &call);
}

static thin_status multiply_sparsely(const training_case *c, int product) {
  const dense_product *operands = &c->dense[product];
  return thin_linear(c->run->context, &operands->x, &c->packed[product], &operands->y, NULL,
                     &c->calls[product]);
}

static thin_status multiply_densely(training_case *c, int first, int64_t copy) {
  for (int product = first; product < c->dense_products; product++) {
    TRY(c->run->dense->multiply(&c->dense[product], copy));
  }
  return THIN_OK;
}

static thin_status run_sparse(void *state, int64_t copy) {
  training_case *c = state;
  TRY(prune(c, copy, NULL));
  for (int product = 0; product < c->sparse_products; product++) TRY(multiply_sparsely(c, product));
  return multiply_densely(c, c->sparse_products, copy);
}

static thin_status run_dense(void *state, int64_t copy) { return multiply_densely(state, FORWARD, copy); }

/* ---- Checking ---- */

/* Takes bands of four rows of the first host matrix, prunes them in place, and transposes them into the
 * second. */
static void prune_bands(int64_t begin, int64_t end, void *argument) {
  const training_case *c = argument;
  const int64_t rows = c->weight.shape[0], columns = c->weight.shape[1];
  const thin_dtype dtype = c->weight.dtype;
  for (int64_t left = 0; left < columns; left += 4) {
    for (int64_t top = 4 * begin; top < 4 * end; top += 4) {
      double tile[16] = {0};
      for (int cell = 0; cell < 16; cell++) {
        int64_t row = top + cell / 4, column = left + cell % 4;
        if (row < rows && column < columns) tile[cell] = load_float(c->host, dtype, row * columns + column);
      }
      prune_tile_greedily(tile);
      for (int cell = 0; cell < 16; cell++) {
        int64_t row = top + cell / 4, column = left + cell % 4;
        if (row >= rows || column >= columns) continue;
        store_float(c->host, dtype, row * columns + column, (float)tile[cell]);
        store_float(c->host, dtype, (columns + column) * rows + row, (float)tile[cell]);
      }
    }
  }
}

/* A packed form that differs from the reference's in any element is infinitely wrong. */
static thin_status check_packing(training_case *c, double *error) {
  const thin_context *context = c->run->context;
  const size_t bytes = bytes_of(&c->weight);
  c->host = malloc(3 * bytes);
  if (!c->host) return FAIL(THIN_OUT_OF_MEMORY, "no memory for the reference");
  TRY(device_copy(context, c->host, c->weight.data, bytes));
  cpu_parallel_for(c->run->host, divide_up(c->weight.shape[0], 4), INFINITY, prune_bands, c);
  TRY(prune(c, c->copies - 1, NULL));
  for (int at = 0; at < c->orientations; at++) {
    char *expected = c->host + (size_t)at * bytes, *got = c->host + 2 * bytes;
    TRY(allocate_matrix(c->run, c->packed[at].rows, c->packed[at].columns, &c->pruned[at]));
    thin_call call = {.size = sizeof call, .stream = c->run->stream};
    TRY(thin_unpack(context, &c->packed[at], &c->pruned[at], &call));
    TRY(device_copy(context, got, c->pruned[at].data, bytes));
    if (memcmp(got, expected, bytes) != 0) *error = INFINITY;
  }
  return THIN_OK;
}

static thin_status check_product(training_case *c, int product, const contender *sparse, double *error) {
  product_check check;
  double found = 0;
  thin_status status = product_check_open(&check, c->run, &c->dense[product].x, &c->pruned[product]);
  if (status == THIN_OK) status = product_check_run(&check, sparse, &c->dense[product].y, &found);
  product_check_close(&check);
  *error = worse(*error, found);
  return status;
}

/* ---- Operands ---- */

static thin_status make_weight(training_case *c, const bench_case *shape) {
  bench *run = c->run;
  thin_tensor drawn;
  TRY(case_random_matrix(run, shape->out, shape->in, &drawn));
  c->weight = drawn;
  TRY(case_copies(run, &drawn, &c->weight.data, &c->copy_bytes, &c->copies));
  c->packed[0] = c->packed[1] = (thin_packed){.size = sizeof(thin_packed), .pattern = THIN_2_4};
  TRY(prune(c, 0, NULL));
  for (int at = 0; at < c->orientations; at++)
    TRY(case_allocate(run, c->packed[at].bytes, &c->packed[at].data));
  return THIN_OK;
}

/* The dense contender reads the weight's copies as its transpose too, since only the time matters. */
static thin_status make_product(training_case *c, int product, const bench_case *shape) {
  bench *run = c->run;
  const int64_t all_sizes[PRODUCTS][3] = {{shape->tokens, shape->in, shape->out},
                                          {shape->tokens, shape->out, shape->in},
                                          {shape->out, shape->tokens, shape->in}},
                *sizes = all_sizes[product];
  dense_product *made = &c->dense[product];
  *made = (dense_product){.library = run->dense, .weights = c->weight.data, .copy_bytes = c->copy_bytes};
  TRY(case_random_matrix(run, sizes[0], sizes[1], &made->x));
  TRY(allocate_matrix(run, sizes[0], sizes[2], &made->y));
  if (product == WEIGHT_GRADIENT) {
    thin_tensor x;
    TRY(case_random_matrix(run, sizes[2], sizes[1], &x));
    made->weights = x.data;
    made->copy_bytes = 0;
  }
  return c->dense_products > 0 && run->dense->prepare ? run->dense->prepare(made, c->copies) : THIN_OK;
}

/* Calls the one product whose call asks for a plan. */
static thin_status plan_product(void *state, int64_t copy) {
  (void)copy;
  return multiply_sparsely(state, ((training_case *)state)->calls[FORWARD].plan ? FORWARD : X_GRADIENT);
}

static thin_status measure(training_case *c, const bench_case *shape) {
  TRY(make_weight(c, shape));
  contender contenders[] = {{.call = run_sparse, .state = c, .copies = c->copies},
                            {.call = run_dense, .state = c, .copies = c->copies}};
  thin_plan plan = {.size = sizeof plan};
  TRY(prune(c, 0, &plan));
  measurement result = {.shape = shape,
                        .kernel = plan.kernel,
                        .sparse = &contenders[0],
                        .dense = c->dense_products > 0 ? &contenders[1] : NULL,
                        .bytes = (double)(bytes_of(&c->weight) + c->packed[0].bytes + c->packed[1].bytes)};
  TRY(check_packing(c, &result.error));
  for (int product = 0; product < larger(c->sparse_products, c->dense_products); product++) {
    TRY(make_product(c, product, shape));
    bool is_sparse = product < c->sparse_products;
    if (is_sparse) TRY(plan_call(c->run, &(contender){plan_product, .state = c}, NULL, &c->calls[product]));
    result.multiply_adds +=
        (double)shape->tokens * (double)shape->out * (double)shape->in / (is_sparse ? 2 : 1);
  }
  for (int product = 0; product < c->sparse_products; product++) {
    TRY(check_product(c, product, &contenders[0], &result.error));
  }
  if (c->sparse_products > 0) result.kernel = c->calls[FORWARD].kernel;
  TRY(time_contenders(c->run, contenders, result.dense ? 2 : 1));
  report_row(c->run, &result);
  return THIN_OK;
}

static thin_status run_case(bench *run, const bench_case *shape, int orientations, int products) {
  if (run->kernel_pattern) return FAIL(THIN_INVALID, "--kernel does not apply to the training suite");
  if (products == PRODUCTS && !run->dense) {
    return FAIL(THIN_UNSUPPORTED, "a training step needs a dense library for the weight's gradient");
  }
  training_case c = {.run = run,
                     .orientations = orientations,
                     .sparse_products = (int)smaller(products, WEIGHT_GRADIENT),
                     .dense_products = run->dense ? products : 0};
  thin_status status = measure(&c, shape);
  for (int product = 0; product < c.dense_products && run->dense->release; product++) {
    run->dense->release(&c.dense[product]);
  }
  free(c.host);
  return status;
}

static thin_status run_pruning(bench *run, const bench_case *shape) { return run_case(run, shape, 2, 0); }
static thin_status run_forward(bench *run, const bench_case *shape) { return run_case(run, shape, 1, 1); }
static thin_status run_step(bench *run, const bench_case *shape) { return run_case(run, shape, 2, PRODUCTS); }

static thin_status refer_to_python(bench *run, const bench_case *shape) {
  (void)run;
  return FAIL(THIN_UNSUPPORTED, "%s needs PyTorch's transposes; run it with `thinmat bench`", shape->suite);
}

const bench_operation prune_and_pack_operation = {"prune_and_pack", run_pruning};
const bench_operation training_forward_operation = {"training_forward", run_forward};
const bench_operation training_step_operation = {"training_step", run_step};
const bench_operation activation_step_operation = {"activation_step", refer_to_python};
