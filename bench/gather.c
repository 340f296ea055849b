/* One case of activation sparsity, beside dense products with the whole weights. For an MLP those are gate
 * and up as one product, then down; dense is not charged for the activation between them. */
#include "gather.h"

#include <stdlib.h>

#include "reference/numbers.h"
#include "report.h"

enum { MAX_TURNS = 8192 };

/* Calls take turns with copies of the weights and with disjoint runs of one random order of the neurons, so
 * that the rows a call reads are cold however few they are. */
typedef struct {
  bench *run;
  gather_operation operation;
  int64_t tokens, neurons, hidden, kept, matrices;
  int64_t weight_copies, runs;
  gather_call device, host; /* the first turn's operands */
  char *weights, *host_memory;
  gather_oracle oracle;
  dense_product dense[2];
} gather_case;

static size_t bytes_of(const gather_case *c, int64_t elements) {
  return (size_t)elements * (size_t)dtype_bytes(c->run->dtype);
}

static size_t matrix_bytes(const gather_case *c) { return bytes_of(c, c->neurons * c->hidden); }

static void place_weights(const gather_case *c, char *data, gather_call *call) {
  int first = c->matrices == WEIGHTS ? GATE : (c->operation == GATHER_GEMV ? UP : DOWN);
  for (int at = 0; at < c->matrices; at++) {
    call->weights[first + at] =
        thin_matrix(data + (size_t)at * matrix_bytes(c), c->run->dtype, c->neurons, c->hidden);
  }
}

static thin_status multiply(void *product, int64_t turn) {
  const sparse_call *p = product;
  const gather_case *c = p->operands;
  gather_call call = c->device;
  place_weights(c, c->weights + (size_t)(turn % c->weight_copies * c->matrices) * matrix_bytes(c), &call);
  if (call.indices.rank) call.indices.data = (int32_t *)call.indices.data + turn / c->weight_copies * c->kept;
  return gather_call_run(c->run->context, &call, &p->call);
}

/* ---- Operands ---- */

/* The magnitude that this share of standard normal values exceeds, after an activation. */
static float threshold_for(double density, thin_activation activation) {
  enum { SAMPLES = 20000 };
  double low = 0, high = 8;
  for (int round = 0; round < 20; round++) {
    uint64_t seed = 3;
    int passing = 0;
    for (int at = 0; at < SAMPLES; at++) {
      passing += fabs(exact_activation(random_normal(&seed), activation)) > (low + high) / 2;
    }
    *(passing > density * SAMPLES ? &low : &high) = (low + high) / 2;
  }
  return (float)low;
}

static thin_status upload(gather_case *c, const thin_tensor *host, size_t bytes, thin_tensor *device) {
  *device = *host;
  TRY(case_allocate(c->run, bytes, &device->data));
  return device_copy(c->run->context, device->data, host->data, bytes);
}

static thin_status make_inputs(gather_case *c, int32_t *order, void *x) {
  uint64_t seed = 4;
  bool projects = has_first_stage(c->operation);
  int64_t columns = projects ? c->hidden : c->kept;
  float scale = projects ? 1 / sqrtf((float)c->hidden) : 1; /* so that an MLP's values stay within fp16 */
  c->host.x = thin_matrix(x, c->run->dtype, c->tokens, columns);
  for (int64_t at = 0; at < c->tokens * columns; at++) {
    store_float(x, c->run->dtype, at, scale * random_normal(&seed));
  }
  TRY(upload(c, &c->host.x, bytes_of(c, c->tokens * columns), &c->device.x));
  if (has_threshold(c->operation)) return THIN_OK;
  for (int32_t at = 0; at < c->neurons; at++) {
    int64_t other = random_below(&seed, at + 1);
    order[at] = order[other];
    order[other] = at;
  }
  c->host.indices = thin_vector(order, THIN_I32, c->kept);
  return upload(c, &c->host.indices, (size_t)c->neurons * sizeof *order, &c->device.indices);
}

static thin_status make_operands(gather_case *c, double density) {
  bench *run = c->run;
  size_t copy_bytes = (size_t)c->matrices * matrix_bytes(c), order_bytes = (size_t)c->neurons * 4;
  size_t activation_bytes = bytes_of(c, c->tokens * larger(c->neurons, c->hidden));
  bool is_gpu = run->context->cuda != NULL;
  c->weight_copies = cold_copies(run, (size_t)((double)copy_bytes * (c->runs > 1 ? 1 : density)) + 1);
  thin_tensor all;
  TRY(case_random_matrix(run, c->weight_copies * c->matrices * c->neurons, c->hidden, &all));
  c->weights = all.data;
  c->host_memory = calloc(order_bytes + 2 * activation_bytes + (is_gpu ? copy_bytes : 0), 1);
  if (!c->host_memory) return FAIL(THIN_OUT_OF_MEMORY, "no memory for the reference");
  char *x = c->host_memory + order_bytes, *y = x + activation_bytes, *weights = y + activation_bytes;
  if (is_gpu) TRY(device_copy(run->context, weights, c->weights, copy_bytes));

  thin_activation activation = c->matrices == WEIGHTS ? THIN_SILU : THIN_IDENTITY;
  c->host = (gather_call){c->operation, .activation = activation};
  if (has_threshold(c->operation)) c->host.threshold = threshold_for(density, activation);
  c->device = c->host;
  place_weights(c, is_gpu ? weights : c->weights, &c->host);
  TRY(make_inputs(c, (int32_t *)c->host_memory, x));
  c->host.y = thin_matrix(y, run->dtype, c->tokens, c->operation == GATHER_GEMV ? c->kept : c->hidden);
  TRY(upload(c, &c->host.y, activation_bytes, &c->device.y));
  return gather_oracle_open(&c->oracle, &c->host, run->host);
}

/* ---- Dense ---- */

static thin_status multiply_dense(void *state, int64_t copy) {
  gather_case *c = state;
  for (int at = 0; at < 2 && c->dense[at].library; at++) TRY(c->run->dense->multiply(&c->dense[at], copy));
  return THIN_OK;
}

/* It reads the same bytes as [out, in], which is the faster layout for it. */
static thin_status add_dense(gather_case *c, dense_product *product, int64_t out, int64_t in, size_t offset) {
  bench *run = c->run;
  *product = (dense_product){.library = run->dense,
                             .weights = c->weights + offset,
                             .copy_bytes = (size_t)c->matrices * matrix_bytes(c)};
  TRY(case_random_matrix(run, c->tokens, in, &product->x));
  TRY(case_random_matrix(run, c->tokens, out, &product->y));
  return run->dense->prepare ? run->dense->prepare(product, c->weight_copies) : THIN_OK;
}

static thin_status make_dense(gather_case *c, const bench_case *shape) {
  if (c->matrices == 1) return add_dense(c, &c->dense[0], shape->out, shape->in, 0);
  TRY(add_dense(c, &c->dense[0], 2 * c->neurons, c->hidden, 0));
  return add_dense(c, &c->dense[1], c->hidden, c->neurons, 2 * matrix_bytes(c));
}

/* ---- Sparse ---- */

static thin_status check(gather_case *c, sparse_call *product, double *error) {
  size_t bytes = bytes_of(c, c->tokens * c->host.y.shape[1]);
  TRY(device_fill(c->run->context, c->device.y.data, 0xFF, bytes));
  TRY(multiply(product, 0));
  TRY(device_copy(c->run->context, c->host.y.data, c->device.y.data, bytes));
  *error = gather_oracle_error(&c->oracle, &c->host);
  return THIN_OK;
}

static thin_status measure(gather_case *c, const bench_case *shape) {
  bench *run = c->run;
  TRY(make_operands(c, shape->density));
  int64_t rows = c->oracle.rows_needed * c->matrices;
  if (c->operation == THRESHOLD_MLP) rows += c->neurons - c->oracle.rows_needed;
  size_t bytes = bytes_of(c, rows * c->hidden + c->tokens * (c->host.x.shape[1] + c->host.y.shape[1]));
  int64_t turns =
      smaller(c->weight_copies * c->runs, divide_up(4 * (int64_t)run->cache_bytes, (int64_t)bytes));
  kernel_choice ours;
  TRY(choose_kernels(run, "gather", (contender){multiply, c, .copies = smaller(turns, MAX_TURNS)}, &ours));
  for (size_t at = 0; at < ours.count; at++) TRY(check(c, &ours.calls[at], &ours.errors[at]));
  ours.contenders[ours.count] = (contender){.call = multiply_dense, .state = c, .copies = c->weight_copies};
  if (run->dense) TRY(make_dense(c, shape));
  TRY(time_contenders(run, ours.contenders, ours.count + (run->dense != NULL)));
  report_kernels(
      run, &ours,
      (measurement){shape, .dense = run->dense ? &ours.contenders[ours.count] : NULL, .bytes = (double)bytes,
                    .multiply_adds = (double)(c->tokens * rows * c->hidden)});
  return THIN_OK;
}

static thin_status run_case(bench *run, const bench_case *shape) {
  gather_case c = {.run = run, .operation = (gather_operation)(shape->operation - gather_operations)};
  bool projects = has_first_stage(c.operation);
  c.tokens = shape->tokens;
  c.neurons = projects ? shape->out : shape->in;
  c.hidden = projects ? shape->in : shape->out;
  c.matrices = projects && c.operation != GATHER_GEMV ? WEIGHTS : 1;
  c.kept = has_threshold(c.operation) ? c.neurons : larger(1, llround(shape->density * (double)c.neurons));
  c.runs = c.neurons / c.kept;
  thin_status status = measure(&c, shape);
  for (int at = 0; at < 2 && run->dense && run->dense->release; at++) run->dense->release(&c.dense[at]);
  gather_oracle_close(&c.oracle);
  free(c.host_memory);
  return status;
}

const bench_operation gather_operations[GATHER_OPERATIONS] = {
    [GATHER_GEMV] = {"gather_gemv", run_case},
    [GATHER_TRANSPOSED_GEMV] = {"gather_transposed_gemv", run_case},
    [GATHER_MLP] = {"gated_mlp", run_case},
    [THRESHOLD_LINEAR] = {"threshold_linear", run_case},
    [THRESHOLD_MLP] = {"threshold_mlp", run_case},
};
