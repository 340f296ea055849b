/* Bindings for attention. Each takes its own arguments, and then (scale, diagonal, key padding mask, q, k,
 * v). The scale and the diagonal may be None, and so may the tensors that the library can do without. A
 * diagonal makes the attention causal. */
#include "binding.h"

typedef struct {
  float scale;
  int64_t diagonal;
  thin_attention_options options;
  const thin_tensor *q, *k, *v;
} operands;

static void take_operands(python_call *call, operands *to) {
  const bool has_scale = !take_none(call);
  to->scale = has_scale ? (float)take_double(call) : 0;
  const bool is_causal = !take_none(call);
  to->diagonal = is_causal ? take_integer(call) : 0;
  to->options = (thin_attention_options){sizeof to->options, has_scale ? &to->scale : NULL,
                                         take_tensor(call, "key_padding_mask"), is_causal,
                                         .diagonal = is_causal ? &to->diagonal : NULL};
  to->q = take_tensor(call, "q");
  to->k = take_tensor(call, "k");
  to->v = take_tensor(call, "v");
}

/* (layout, operands..., o, lse), and for the backward pass (d_o, d_lse, dq, dk, dv) after those. */
static PyObject *attend(python_call *call, bool is_backward) {
  const thin_layout layout = take_layout(call);
  operands of;
  take_operands(call, &of);
  const thin_tensor *o = take_tensor(call, "o"), *lse = take_tensor(call, "lse");
  if (is_backward) {
    const thin_tensor *d_o = take_tensor(call, "d_o"), *d_lse = take_tensor(call, "d_lse"),
                      *dq = take_tensor(call, "dq"), *dk = take_tensor(call, "dk"),
                      *dv = take_tensor(call, "dv");
    const thin_attention_gradients gradients = {sizeof gradients, d_o, d_lse, dq, dk, dv};
    RUN(thin_attention_backward, &layout, of.q, of.k, of.v, o, lse, &gradients, &of.options);
  } else {
    RUN(thin_attention, &layout, of.q, of.k, of.v, o, lse, &of.options);
  }
  return kernel_of(call);
}

OPERATION(attention) { return attend(call, false); }
OPERATION(attention_backward) { return attend(call, true); }

/* (block, budget, amount, is filled, always, query padding mask, kept, error, mask, operands...) */
OPERATION(select_blocks) {
  thin_block_choice selection = {.size = sizeof selection};
  selection.block = take_integer(call);
  selection.budget = (thin_budget)take_integer(call);
  selection.amount = take_double(call);
  selection.is_filled = (int32_t)take_integer(call);
  selection.always = take_tensor(call, "always");
  selection.query_padding_mask = take_tensor(call, "query_padding_mask");
  selection.kept = take_tensor(call, "kept");
  selection.error = take_tensor(call, "error");
  const thin_tensor *mask = take_tensor(call, "mask");
  operands of;
  take_operands(call, &of);
  RUN(thin_select_blocks, of.q, of.k, of.v, &selection, mask, &of.options);
  return kernel_of(call);
}

/* (block, mask, operands..., o, lse) */
OPERATION(fill_blocks) {
  const int64_t block = take_integer(call);
  const thin_tensor *mask = take_tensor(call, "mask");
  operands of;
  take_operands(call, &of);
  const thin_tensor *o = take_tensor(call, "o"), *lse = take_tensor(call, "lse");
  RUN(thin_fill_blocks, mask, block, of.q, of.k, of.v, o, lse, &of.options);
  return kernel_of(call);
}

PyMethodDef attention_methods[] = {
    METHOD(attention), METHOD(attention_backward), METHOD(select_blocks), METHOD(fill_blocks), {0}};
