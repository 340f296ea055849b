/* Random operands for the activation-sparsity products. */
#pragma once

#include "reference/gather_call.h"
#include "tensors.h"

typedef struct {
  gather_operation operation;
  thin_dtype dtype;
  int64_t tokens, neurons, hidden;
  int64_t length, count; /* of the indices; a negative count means none. Thresholded products ignore both. */
  arrangement x, weights, others;
  thin_activation activation;
  bool gated, biased, wide; /* wide means int64 */
} gather_recipe;

typedef struct {
  gather_recipe recipe;
  test_tensor x, y, indices, count, weights[WEIGHTS], biases[WEIGHTS];
  float threshold;
} gather_case;

/* Indices are unsorted, and may repeat. Every row that the call has no use for holds NaN. */
gather_case make_gather_case(gather_recipe recipe);

void set_index(const test_tensor *tensor, int64_t at, int64_t value);
int64_t get_index(const test_tensor *tensor, int64_t at);

gather_call operands_on_device(const gather_case *c);

/* Plans and runs the case, and downloads y. A null kernel means the automatic choice. */
thin_status run_gather_case(const gather_case *c, const char *kernel);

/* Compares every element of the downloaded y with fp64. */
void check_gather_case(const gather_case *c);
