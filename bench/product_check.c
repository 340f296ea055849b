#include "product_check.h"

#include <stdlib.h>

#include "cpu/cpu.h"
#include "reference/numbers.h"

static float widened[1 << 16];

static inline double element(const product_check *check, const void *data, int64_t at) {
  return check->run->dtype == THIN_F32 ? ((const float *)data)[at] : widened[((const uint16_t *)data)[at]];
}

static void sum_samples(int64_t begin, int64_t end, void *argument) {
  product_check *check = argument;
  for (int64_t sample = begin; sample < end; sample++) {
    int64_t t = sample / SAMPLED_ROWS, r = sample % SAMPLED_ROWS;
    double sum = 0, magnitude = 0;
    for (int64_t column = 0; column < check->in; column++) {
      double product = element(check, check->weight, check->sampled_rows[r] * check->in + column) *
                       element(check, check->x, check->sampled_tokens[t] * check->in + column);
      sum += product;
      magnitude += fabs(product);
    }
    check->sums[t][r] = sum;
    check->magnitudes[t][r] = magnitude;
  }
}

static void project_weight(int64_t begin, int64_t end, void *argument) {
  const product_check *check = argument;
  for (int64_t row = 0; row < check->out; row++) {
    for (int64_t column = begin; column < end; column++) {
      check->projected_weight[column] +=
          check->signs[row] * element(check, check->weight, row * check->in + column);
    }
  }
}

static void project_x(int64_t begin, int64_t end, void *argument) {
  const product_check *check = argument;
  for (int64_t token = begin; token < end; token++) {
    double sum = 0;
    for (int64_t column = 0; column < check->in; column++) {
      sum += check->projected_weight[column] * element(check, check->x, token * check->in + column);
    }
    check->projections[token] = sum;
  }
}

/* Rounding errors under random signs add as a square root. The bound is about ten of their standard
 * deviations. */
static void compare_projections(int64_t begin, int64_t end, void *argument) {
  const product_check *check = argument;
  double summation = sqrt((double)check->out) * summation_allowance((double)check->in * check->looseness);
  for (int64_t token = begin; token < end; token++) {
    double sum = 0, squares = 0;
    for (int64_t row = 0; row < check->out; row++) {
      double y = element(check, check->y, token * check->out + row);
      sum += check->signs[row] * y;
      squares += y * y;
    }
    double bound = 2 * unit_in_last_place(1, check->run->dtype) * sqrt(squares) + summation;
    check->errors[token] = fabs(sum - check->projections[token]) / bound;
  }
}

thin_status product_check_open(product_check *check, const bench *run, const thin_tensor *x,
                               const thin_tensor *weight) {
  *check = (product_check){
      .run = run, .out = weight->shape[0], .in = weight->shape[1], .tokens = x->shape[0], .looseness = 1};
  size_t out = (size_t)check->out, in = (size_t)check->in, tokens = (size_t)check->tokens;
  size_t bytes = (size_t)dtype_bytes(run->dtype);
  check->signs = calloc(out + in + 2 * tokens, sizeof(double));
  check->weight = malloc(out * in * bytes);
  check->x = malloc(tokens * in * bytes);
  check->y = malloc(tokens * out * bytes);
  if (!check->signs || !check->weight || !check->x || !check->y)
    return FAIL(THIN_OUT_OF_MEMORY, "no memory for the reference");
  check->projected_weight = check->signs + out;
  check->projections = check->projected_weight + in;
  check->errors = check->projections + tokens;
  TRY(device_copy(run->context, check->weight, weight->data, out * in * bytes));
  TRY(device_copy(run->context, check->x, x->data, tokens * in * bytes));

  for (size_t bits = 0; bits < COUNT_OF(widened); bits++) {
    widened[bits] = run->dtype == THIN_F16 ? f16_to_float((uint16_t)bits) : bf16_to_float((uint16_t)bits);
  }
  uint64_t seed = 2;
  for (size_t row = 0; row < out; row++) check->signs[row] = random_bits(&seed) & 1 ? 1 : -1;
  for (int at = 0; at < SAMPLED_ROWS; at++)
    check->sampled_rows[at] = at ? random_below(&seed, check->out) : check->out - 1;
  for (int at = 0; at < SAMPLED_TOKENS; at++)
    check->sampled_tokens[at] = at ? random_below(&seed, check->tokens) : check->tokens - 1;
  cpu_parallel_for(run->host, (int64_t)SAMPLED_TOKENS * SAMPLED_ROWS, INFINITY, sum_samples, check);
  cpu_parallel_for(run->host, check->in, INFINITY, project_weight, check);
  cpu_parallel_for(run->host, check->tokens, INFINITY, project_x, check);
  return THIN_OK;
}

void product_check_close(product_check *check) {
  free(check->signs);
  free(check->weight);
  free(check->x);
  free(check->y);
}

thin_status product_check_run(product_check *check, const contender *each, const thin_tensor *y,
                              double *error) {
  const bench *run = check->run;
  size_t bytes = (size_t)(check->tokens * check->out * dtype_bytes(run->dtype));
  TRY(device_fill(run->context, y->data, 0xFF, bytes));
  TRY(each->call(each->state, each->copies - 1));
  TRY(device_copy(run->context, check->y, y->data, bytes));
  cpu_parallel_for(run->host, check->tokens, (double)bytes, compare_projections, check);
  *error = 0;
  for (int64_t token = 0; token < check->tokens; token++) *error = worse(*error, check->errors[token]);
  for (int t = 0; t < SAMPLED_TOKENS; t++) {
    for (int r = 0; r < SAMPLED_ROWS; r++) {
      double got = element(check, check->y, check->sampled_tokens[t] * check->out + check->sampled_rows[r]);
      *error = worse(*error, error_share(got, check->sums[t][r], check->magnitudes[t][r] * check->looseness,
                                         THIN_IDENTITY, run->dtype));
    }
  }
  return THIN_OK;
}
