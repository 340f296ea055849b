/* The block-sparse suites. The layout covers out x in. Each product stands beside the dense linear layer of
 * the same sizes, and each softmax beside the memory's bandwidth. */
#include <float.h>
#include <stdlib.h>

#include "reference/numbers.h"
#include "report.h"

enum { SAMPLES = 512, SIZE = 8192, TOKENS = 4096 };

typedef enum {
  LINEAR,
  SDD = THIN_SDD,
  DSD = THIN_DSD,
  DDS = THIN_DDS,
  SOFTMAX,
  SOFTMAX_BACKWARD,
  KINDS
} block_kind;

typedef struct {
  bench_operation base;
  int64_t block;
  block_kind kind;
} block_operation;

/* A product is c = a * b. Softmax is from a to c, and its backward pass from y = b and dy = a. */
typedef struct {
  bench *run;
  const block_operation *operation;
  thin_layout layout;
  int64_t *slots; /* on the host: for each block of the mask, its slot or -1 */
  thin_tensor a, b, c;
  void *host[3];
  dense_product dense;
} tensor_case;

static thin_status call_once(void *state, int64_t copy) {
  (void)copy;
  const tensor_case *t = ((const sparse_call *)state)->operands;
  const thin_call *call = &((const sparse_call *)state)->call;
  const thin_context *context = t->run->context;
  if (t->operation->kind == SOFTMAX) return thin_block_softmax(context, &t->layout, &t->a, &t->c, NULL, call);
  if (t->operation->kind == SOFTMAX_BACKWARD)
    return thin_block_softmax_backward(context, &t->layout, &t->b, &t->a, &t->c, NULL, call);
  return thin_block_matmul(context, &t->layout, (thin_block_mode)t->operation->kind, &t->a, &t->b, &t->c,
                           NULL, call);
}

static thin_status make_layout(tensor_case *t, const bench_case *shape) {
  const int64_t block = t->operation->block, rows = shape->out / block, columns = shape->in / block,
                count = rows * columns;
  t->layout = (thin_layout){.size = sizeof t->layout, .block = block};
  if (!(t->slots = malloc((size_t)count * (sizeof *t->slots + 1))))
    return FAIL(THIN_OUT_OF_MEMORY, "out of memory");
  uint8_t *kept = (uint8_t *)(t->slots + count);
  uint64_t seed = 3;
  for (int64_t at = 0; at < count; at++) {
    kept[at] = random_below(&seed, count - at) < llround(shape->density * (double)count) - t->layout.capacity;
    t->slots[at] = kept[at] ? t->layout.capacity++ : -1;
  }
  return case_layout(t->run, (thin_tensor){kept, THIN_U8, 4, {1, 1, rows, columns}, {0, 0, columns, 1}},
                     &t->layout);
}

static thin_status make_operand(const tensor_case *t, bool is_packed, int64_t rows, int64_t columns,
                                thin_tensor *made) {
  const int64_t planes = is_packed ? t->layout.capacity : 1;
  if (is_packed) rows = columns = t->layout.block;
  TRY(case_random_matrix(t->run, planes * rows, columns, made));
  *made =
      (thin_tensor){made->data, made->dtype, 4, {1, planes, rows, columns}, {0, rows * columns, columns, 1}};
  return THIN_OK;
}

static size_t bytes_of(const thin_tensor *tensor) {
  return (size_t)(tensor->shape[1] * tensor->strides[1] * dtype_bytes(tensor->dtype));
}

static bool is_packed(const tensor_case *t, int operand) {
  static const block_kind packed_in[] = {DSD, DDS, SDD};
  return t->operation->kind >= SOFTMAX || t->operation->kind == packed_in[operand];
}

/* An element of a, b or c as a dense matrix, or `absent`. */
static double element(const tensor_case *t, int operand, int64_t row, int64_t column, double absent) {
  const int64_t block = t->layout.block, width = (operand == 0   ? &t->a
                                                  : operand == 1 ? &t->b
                                                                 : &t->c)
                                                     ->shape[3];
  if (!is_packed(t, operand)) return load_float(t->host[operand], t->run->dtype, row * width + column);
  int64_t slot = t->slots[row / block * t->layout.shape[3] + column / block];
  return slot < 0 ? absent
                  : load_float(t->host[operand], t->run->dtype,
                               (slot * block + row % block) * block + column % block);
}

static double sample_error(const tensor_case *t, int64_t row, int64_t column, int64_t depth) {
  const block_kind kind = t->operation->kind;
  double sum = 0, magnitude = 0;
  for (int64_t k = 0; k < depth; k++) {
    double term = kind == SOFTMAX ? exp(element(t, 0, row, k, -INFINITY))
                                  : element(t, 0, row, k, 0) * (kind > SOFTMAX ? element(t, 1, row, k, 0)
                                                                               : element(t, 1, k, column, 0));
    sum += term;
    magnitude += fabs(term);
  }
  if (kind == SOFTMAX) magnitude = sum = exp(element(t, 0, row, column, 0)) / sum;
  if (kind == SOFTMAX_BACKWARD) {
    sum = element(t, 1, row, column, 0) * (element(t, 0, row, column, 0) - sum);
    magnitude *= fabs(element(t, 1, row, column, 0));
  }
  return error_share(element(t, 2, row, column, 0), sum, magnitude, THIN_IDENTITY, t->run->dtype);
}

static thin_status check_samples(tensor_case *t, sparse_call *call, int64_t rows, int64_t columns,
                                 int64_t depth, double *error) {
  const thin_tensor *operands[] = {&t->a, &t->b, &t->c};
  TRY(device_fill(t->run->context, t->c.data, 0xFF, bytes_of(&t->c)));
  TRY(call_once(call, 0));
  for (int at = 0; at < 3; at++) {
    if (!t->host[at] && !(t->host[at] = malloc(bytes_of(operands[at]))))
      return FAIL(THIN_OUT_OF_MEMORY, "no memory for the reference");
    TRY(device_copy(t->run->context, t->host[at], operands[at]->data, bytes_of(operands[at])));
  }
  uint64_t seed = 4;
  *error = 0;
  for (int done = 0; done < SAMPLES;) {
    int64_t row = random_below(&seed, rows), column = random_below(&seed, columns);
    if (element(t, 2, row, column, DBL_MAX) == DBL_MAX) continue;
    *error = worse(*error, sample_error(t, row, column, depth));
    done++;
  }
  return THIN_OK;
}

static thin_status make_dense(tensor_case *t, const bench_case *shape, contender *dense) {
  thin_tensor weight;
  t->dense.library = t->run->dense;
  TRY(case_random_matrix(t->run, shape->out, shape->in, &weight));
  TRY(case_random_matrix(t->run, shape->tokens, shape->in, &t->dense.x));
  TRY(case_random_matrix(t->run, shape->tokens, shape->out, &t->dense.y));
  t->dense.weights = weight.data;
  *dense = (contender){.call = t->run->dense->multiply, .state = &t->dense, .copies = 1};
  return t->run->dense->prepare ? t->run->dense->prepare(&t->dense, 1) : THIN_OK;
}

/* At these sizes the operands outgrow the cache, so they need no copies. */
static thin_status measure(tensor_case *t, const bench_case *shape) {
  bench *run = t->run;
  const block_kind kind = t->operation->kind;
  const int64_t m = kind == DDS ? shape->tokens : shape->out, n = kind == DSD ? shape->tokens : shape->in;
  const int64_t k = kind == SDD ? shape->tokens : kind == DDS ? shape->out : shape->in;
  TRY(make_layout(t, shape));
  TRY(make_operand(t, is_packed(t, 0), m, k, &t->a));
  TRY(make_operand(t, is_packed(t, 1), k, n, &t->b));
  TRY(make_operand(t, is_packed(t, 2), m, n, &t->c));

  kernel_choice ours;
  TRY(choose_kernels(run, kind < SOFTMAX ? "block_matmul" : "block_softmax",
                     (contender){call_once, t, .copies = 1}, &ours));
  for (size_t at = 0; at < ours.count; at++)
    TRY(check_samples(t, &ours.calls[at], m, n, k, &ours.errors[at]));
  contender *dense = run->dense && kind < SOFTMAX ? &ours.contenders[ours.count] : NULL;
  if (dense) TRY(make_dense(t, shape, dense));
  TRY(time_contenders(run, ours.contenders, ours.count + (dense != NULL)));
  const size_t bytes = bytes_of(&t->a) + (kind == SOFTMAX ? 0 : bytes_of(&t->b)) + bytes_of(&t->c);
  report_kernels(run, &ours,
                 (measurement){shape, .dense = dense, .bytes = (double)bytes,
                               .multiply_adds = kind < SOFTMAX ? (double)(m * n * k) * shape->density : 0});
  return THIN_OK;
}

static thin_status run_case(bench *run, const bench_case *shape) {
  tensor_case t = {run, .operation = (const block_operation *)shape->operation};
  if (t.operation->kind == LINEAR) return run_linear_case(run, shape, (thin_pattern)t.operation->block);
  thin_status status = measure(&t, shape);
  if (run->dense && run->dense->release) run->dense->release(&t.dense);
  for (int at = 0; at < 3; at++) free(t.host[at]);
  free(t.slots);
  return status;
}

#define ONE(block, name, kind) \
  { {"block" #block "_" name, run_case}, block, kind }
#define ALL_KINDS(block)                                                                                  \
  {                                                                                                       \
    ONE(block, "linear", LINEAR), ONE(block, "sdd", SDD), ONE(block, "dsd", DSD), ONE(block, "dds", DDS), \
        ONE(block, "softmax", SOFTMAX), ONE(block, "softmax_backward", SOFTMAX_BACKWARD)                  \
  }

static const block_operation operations[][KINDS] = {ALL_KINDS(16), ALL_KINDS(32), ALL_KINDS(64),
                                                    ALL_KINDS(128)};

static void add_each_size(case_list *list, block_kind kind, int64_t size, int64_t tokens, double density) {
  for (size_t at = 0; at < COUNT_OF(operations); at++)
    add_case(list, (bench_case){NULL, &operations[at][kind].base, size, size, tokens, density});
}

void add_block_suite(case_list *list) {
  static const double densities[] = {0.5, 0.35, 0.2, 0.1, 0.05};
  for (size_t at = 0; at < 2 * COUNT_OF(densities); at++)
    add_each_size(list, LINEAR, SIZE, at < COUNT_OF(densities) ? TOKENS : 1,
                  densities[at % COUNT_OF(densities)]);
}

void add_block_80_suite(case_list *list) {
  add_each_size(list, LINEAR, SIZE, TOKENS, 0.2);
  add_each_size(list, LINEAR, SIZE, 1, 0.2);
}

void add_block_random_suite(case_list *list) {
  uint64_t seed = 6;
  for (size_t at = 0; at < 100; at++) {
    const block_operation *linear = &operations[at % COUNT_OF(operations)][LINEAR];
    bench_case one = random_case(&seed, linear->block);
    one.operation = &linear->base;
    one.density = (double)(1 + random_below(&seed, 10)) / 20;
    add_case(list, one);
  }
}

void add_block_tensor_suite(case_list *list) {
  for (block_kind kind = SDD; kind < KINDS; kind++)
    add_each_size(list, kind, kind < SOFTMAX ? SIZE : 4 * SIZE, kind < SOFTMAX ? TOKENS : 1,
                  kind < SOFTMAX ? 0.2 : 0.0625);
}

void add_block_cpu_suite(case_list *list) {
  add_each_size(list, LINEAR, SIZE / 2, 1, 0.2);
  add_each_size(list, LINEAR, SIZE / 2, 256, 0.2);
}
