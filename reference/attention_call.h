/* An attention call that the benchmark and the tests can plan and repeat, and the fp64 rules that judge it.
 */
#pragma once

#include "core/context.h"

/* In the order of thin_attention's arguments, and then of the gradients. */
typedef enum { Q, K, V, O, LSE, D_O, D_LSE, DQ, DK, DV, KEY_MASK, ATTENTION_TENSORS } attention_tensor;

typedef struct {
  const thin_context *context;
  thin_layout layout;
  thin_tensor tensors[ATTENTION_TENSORS]; /* those of rank 0 are left out */
  float scale;
  bool is_causal;
  int64_t diagonal;

  /* The same views of copies on the host, and the mask that the layout was built from. */
  thin_tensor mirrors[ATTENTION_TENSORS], mask;
} attention_call;

thin_status call_attention(const attention_call *a, bool is_backward, const thin_call *call);

/* Each gives the worst error of one token's results as a share of what is allowed; above 1, or NaN, is wrong.
 *
 * Weights and their gradients may be rounded to the operands' type before they are multiplied, so an element
 * is allowed ulp(y) + (epsilon + 2^-18) * the sum of its terms' magnitudes. Gradients are those of the lse
 * and o that the call was given, so check the forward pass too. */
double attention_output_error(const attention_call *a, int batch, int head, int query);
double attention_query_gradient_error(const attention_call *a, int batch, int head, int query);
double attention_key_gradients_error(const attention_call *a, int batch, int key_head, int key);
