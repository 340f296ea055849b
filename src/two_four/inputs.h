/* What the kernels behind thin_sparse_input_linear are given. */
#pragma once

#include "two_four/two_four.h"

extern const kernel_table two_four_inputs_table;

typedef struct {
  thin_tensor x, weight, y;
  thin_tensor bias, importance, gate, weight_scale; /* the rank of one that was not given is zero */
  thin_activation activation;                       /* of the gate, or else of x */
  bool accumulates_fast;
} input_problem;

static inline bool rounds_inputs(const input_problem *p) { return p->weight.dtype == THIN_F8_E4M3; }

/* Only a product's first operand can be sparse, so the packed tokens take the place of a 2:4 weight, and the
 * dense weight that of x. This is that product, without its result and its bias. Its one part has no memory
 * yet. */
linear_problem swapped_product(const thin_context *context, const input_problem *p);

/* The workspace that the part takes, which is a multiple of WORKSPACE_ALIGNMENT, and its place in it. */
size_t packed_inputs_bytes(const linear_problem *product);
void place_packed_inputs(linear_problem *product, const char *memory);
