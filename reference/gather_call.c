#include "gather_call.h"

#include <stdlib.h>

#include "core/dtype.h"
#include "core/status.h"
#include "cpu/cpu.h"
#include "numbers.h"

static const thin_tensor *or_null(const thin_tensor *tensor) { return tensor->rank ? tensor : NULL; }

thin_status gather_call_run(const thin_context *context, const gather_call *operands, const thin_call *call) {
  const thin_tensor *x = &operands->x, *y = &operands->y, *w = operands->weights, *b = operands->biases;
  thin_selection selection = {sizeof selection, &operands->indices, or_null(&operands->count)};
  thin_gather_options options = {.size = sizeof options,
                                 .bias = or_null(&b[operands->operation == GATHER_GEMV ? UP : DOWN]),
                                 .activation = operands->activation};
  thin_mlp mlp = {sizeof mlp,
                  or_null(&w[GATE]),
                  &w[UP],
                  &w[DOWN],
                  or_null(&b[GATE]),
                  or_null(&b[UP]),
                  or_null(&b[DOWN]),
                  .activation = operands->activation};
  thin_tensor columns = {w[DOWN].data,
                         w[DOWN].dtype,
                         w[DOWN].rank,
                         {w[DOWN].shape[1], w[DOWN].shape[0]},
                         {w[DOWN].strides[1], w[DOWN].strides[0]}};
  switch (operands->operation) {
    case GATHER_GEMV: return thin_gather_gemv(context, x, &w[UP], &selection, y, &options, call);
    case GATHER_TRANSPOSED_GEMV:
      return thin_gather_transposed_gemv(context, x, &w[DOWN], &selection, y, &options, call);
    case GATHER_MLP: return thin_gather_mlp(context, x, &mlp, &selection, y, call);
    case THRESHOLD_LINEAR:
      return thin_threshold_linear(context, x, &columns, operands->threshold, y, &options, call);
    default: return thin_threshold_mlp(context, x, &mlp, operands->threshold, y, call);
  }
}

/* ---- The oracle ---- */

typedef struct {
  double value, doubt; /* a right result lies within `doubt` of `value` */
} estimate;

typedef struct {
  const gather_call *call;
  gather_oracle *oracle;
  int64_t tokens, hidden, length, count;
  double *x;         /* [tokens, hidden], for a first stage */
  estimate *between; /* [length, tokens]: what scales the rows of `down` */
  bool *needed;      /* [length] */
} oracle_job;

static double element(const thin_tensor *matrix, int64_t row, int64_t column) {
  return load_float(matrix->data, matrix->dtype, row * matrix->strides[0] + column * matrix->strides[1]);
}

static double bias_element(const thin_tensor *bias, int64_t at) {
  return bias->rank ? load_float(bias->data, bias->dtype, at * bias->strides[0]) : 0;
}

static int64_t row_of_entry(const gather_call *call, int64_t entry) {
  const thin_tensor *indices = &call->indices;
  return indices->rank ? load_index(indices->data, indices->dtype, entry * indices->strides[0]) : entry;
}

static double rounded(double value, thin_dtype dtype) {
  float storage;
  store_float(&storage, dtype, 0, (float)value);
  return load_float(&storage, dtype, 0);
}

static estimate dot(const oracle_job *job, gather_weight which, int64_t token, int64_t row) {
  double sum = bias_element(&job->call->biases[which], row), magnitude = fabs(sum);
  for (int64_t column = 0; column < job->hidden; column++) {
    double product = job->x[token * job->hidden + column] * element(&job->call->weights[which], row, column);
    sum += product;
    magnitude += fabs(product);
  }
  return (estimate){sum, summation_allowance(magnitude)};
}

/* An MLP's h: rounded as the library rounds it, with doubt only where it could round or mask the other way.
 */
static estimate hidden_value(const oracle_job *job, int64_t token, int64_t row) {
  const gather_call *call = job->call;
  bool gated = call->weights[GATE].rank != 0;
  estimate h = dot(job, gated ? GATE : UP, token, row);
  h.doubt *= call->activation == THIN_SQUARED_RELU ? 2 * fabs(h.value) + h.doubt : 1.2;
  h.value = exact_activation(h.value, call->activation);
  double margin = has_threshold(call->operation) ? fabs(h.value) - call->threshold : INFINITY;
  double blur = h.doubt + (gated ? 0 : unit_in_last_place(h.value, call->x.dtype));
  if (margin < -blur) return (estimate){0, 0};
  if (gated) {
    estimate up = dot(job, UP, token, row);
    h = (estimate){h.value * up.value, h.doubt * (fabs(up.value) + up.doubt) + fabs(h.value) * up.doubt};
  }
  double middle = rounded(h.value, call->x.dtype);
  double doubt = fmax(rounded(h.value + h.doubt, call->x.dtype) - middle,
                      middle - rounded(h.value - h.doubt, call->x.dtype));
  /* A little more, because the output is rounded with the difference in it. */
  return (estimate){middle, (1 + 0x1p-6) * (doubt + (margin <= blur ? fabs(middle) : 0))};
}

static void first_stage(int64_t begin, int64_t end, void *argument) {
  const oracle_job *job = argument;
  const gather_call *call = job->call;
  for (int64_t entry = begin; entry < end; entry++) {
    for (int64_t token = 0; token < job->tokens; token++) {
      estimate *h = &job->between[entry * job->tokens + token];
      if (call->operation == GATHER_GEMV) {
        estimate sum = dot(job, UP, token, row_of_entry(call, entry));
        job->oracle->sums[token * job->length + entry] = sum.value;
        job->oracle->magnitudes[token * job->length + entry] = sum.doubt / summation_allowance(1);
      } else if (has_first_stage(call->operation)) {
        *h = hidden_value(job, token, row_of_entry(call, entry));
      } else {
        h->value = element(&call->x, token, entry);
        if (has_threshold(call->operation) && fabs(h->value) <= call->threshold) h->value = 0;
      }
      job->needed[entry] |= !has_threshold(call->operation) || h->value != 0 || h->doubt != 0;
    }
  }
}

static void second_stage(int64_t begin, int64_t end, void *argument) {
  const oracle_job *job = argument;
  double *sums = job->oracle->sums, *magnitudes = job->oracle->magnitudes;
  for (int64_t token = 0; token < job->tokens; token++) {
    for (int64_t column = begin; column < end; column++) {
      sums[token * job->hidden + column] = bias_element(&job->call->biases[DOWN], column);
      magnitudes[token * job->hidden + column] = fabs(sums[token * job->hidden + column]);
    }
  }
  for (int64_t entry = 0; entry < job->count; entry++) {
    int64_t row = row_of_entry(job->call, entry);
    for (int64_t column = begin; job->needed[entry] && column < end; column++) {
      double weight = element(&job->call->weights[DOWN], row, column);
      for (int64_t token = 0; token < job->tokens; token++) {
        estimate h = job->between[entry * job->tokens + token];
        sums[token * job->hidden + column] += h.value * weight;
        magnitudes[token * job->hidden + column] +=
            (fabs(h.value) + h.doubt / summation_allowance(1)) * fabs(weight);
      }
    }
  }
}

static void share_out(const thin_context *threads, int64_t count, thin_task task, oracle_job *job) {
  if (threads) {
    cpu_parallel_for(threads, count, INFINITY, task, job);
  } else {
    task(0, count, job);
  }
}

static void run_stages(oracle_job *job, const thin_context *threads) {
  for (int64_t at = 0; has_first_stage(job->call->operation) && at < job->tokens * job->hidden; at++) {
    job->x[at] = element(&job->call->x, at / job->hidden, at % job->hidden);
  }
  share_out(threads, job->count, first_stage, job);
  if (job->call->operation != GATHER_GEMV) share_out(threads, job->hidden, second_stage, job);
  for (int64_t entry = 0; entry < job->count; entry++) job->oracle->rows_needed += job->needed[entry];
}

thin_status gather_oracle_open(gather_oracle *oracle, const gather_call *operands,
                               const thin_context *threads) {
  const thin_tensor *weight = &operands->weights[operands->operation == GATHER_GEMV ? UP : DOWN];
  oracle_job job = {operands, oracle, .tokens = operands->x.shape[0], .hidden = weight->shape[1]};
  job.length = operands->indices.rank ? operands->indices.shape[0] : weight->shape[0];
  job.count = operands->count.rank ? load_index(operands->count.data, operands->count.dtype, 0) : job.length;
  size_t outputs = (size_t)(job.tokens * operands->y.shape[1]) + 1;
  *oracle = (gather_oracle){calloc(outputs, sizeof(double)), calloc(outputs, sizeof(double)), 0};
  job.x = calloc((size_t)(job.tokens * job.hidden) + 1, sizeof *job.x);
  job.between = calloc((size_t)(job.tokens * job.length) + 1, sizeof *job.between);
  job.needed = calloc((size_t)job.length + 1, sizeof *job.needed);
  bool allocated = oracle->sums && oracle->magnitudes && job.x && job.between && job.needed;
  if (allocated) run_stages(&job, threads);
  free(job.x);
  free(job.between);
  free(job.needed);
  return allocated ? THIN_OK : FAIL(THIN_OUT_OF_MEMORY, "no memory for the reference");
}

void gather_oracle_close(gather_oracle *oracle) {
  free(oracle->sums);
  free(oracle->magnitudes);
}

double gather_oracle_error(const gather_oracle *oracle, const gather_call *operands) {
  bool is_mlp = operands->operation == GATHER_MLP || operands->operation == THRESHOLD_MLP;
  const thin_tensor *y = &operands->y;
  double error = 0;
  for (int64_t at = 0; at < y->shape[0] * y->shape[1]; at++) {
    error = worse(
        error, error_share(element(y, at / y->shape[1], at % y->shape[1]), oracle->sums[at],
                           oracle->magnitudes[at], is_mlp ? THIN_IDENTITY : operands->activation, y->dtype));
  }
  return error;
}
