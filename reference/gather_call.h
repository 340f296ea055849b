/* One call of any activation-sparsity product, and its result in fp64, for the benchmark and the tests. */
#pragma once

#include "core/context.h"

typedef enum {
  GATHER_GEMV,
  GATHER_TRANSPOSED_GEMV,
  GATHER_MLP,
  THRESHOLD_LINEAR,
  THRESHOLD_MLP,
  GATHER_OPERATIONS,
} gather_operation;

/* The weights are [neurons, hidden]. GATHER_GEMV uses `up` and its bias, and the two other single products
 * use `down` and its. */
typedef enum { GATE, UP, DOWN, WEIGHTS } gather_weight;

/* A tensor of rank zero is absent. */
typedef struct {
  gather_operation operation;
  thin_tensor x, y, indices, count, weights[WEIGHTS], biases[WEIGHTS];
  thin_activation activation;
  float threshold;
} gather_call;

static inline bool has_first_stage(gather_operation operation) {
  return operation != GATHER_TRANSPOSED_GEMV && operation != THRESHOLD_LINEAR;
}

static inline bool has_threshold(gather_operation operation) { return operation >= THRESHOLD_LINEAR; }

thin_status gather_call_run(const thin_context *context, const gather_call *operands, const thin_call *call);

/* For each element of y in row-major order: the sum before any last activation, and the summed magnitudes of
 * its terms, raised to cover what an MLP's first stage may pass on. */
typedef struct {
  double *sums, *magnitudes;
  int64_t rows_needed; /* of the last weight */
} gather_oracle;

/* The operands are in host memory. `threads` is a CPU context, or null. Close the oracle even if this fails.
 */
thin_status gather_oracle_open(gather_oracle *oracle, const gather_call *operands,
                               const thin_context *threads);
void gather_oracle_close(gather_oracle *oracle);

/* The worst error in `operands->y` as a share of its bound. Above 1, or NaN, is wrong. */
double gather_oracle_error(const gather_oracle *oracle, const gather_call *operands);
