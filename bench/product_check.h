/* Checks y = x * transpose(weight) in fp64, at far less than the product's cost: a grid of sampled elements
 * one by one, and every element through a random projection of each token's row. */
#pragma once

#include "bench.h"

enum { SAMPLED_ROWS = 32, SAMPLED_TOKENS = 32 };

typedef struct {
  const bench *run;
  int64_t out, in, tokens;
  int64_t sampled_rows[SAMPLED_ROWS], sampled_tokens[SAMPLED_TOKENS];
  double sums[SAMPLED_TOKENS][SAMPLED_ROWS], magnitudes[SAMPLED_TOKENS][SAMPLED_ROWS];
  double looseness; /* how many times as far as fp32 sums these may stray; 1 after opening */
  double *signs, *projected_weight, *projections, *errors;
  void *weight, *x, *y; /* on the host */
} product_check;

/* The operands are dense, row-major and on the benchmark's device. Close the check even if this fails. */
thin_status product_check_open(product_check *check, const bench *run, const thin_tensor *x,
                               const thin_tensor *weight);
void product_check_close(product_check *check);

/* Poisons y, makes one call, and gives the worst error as a share of its bound. Above 1, or NaN, is wrong. */
thin_status product_check_run(product_check *check, const contender *each, const thin_tensor *y,
                              double *error);
