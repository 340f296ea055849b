/* thin_attention and its backward pass: check, choose, launch. */
#include "attention/attention.h"

#include "attention/operands.h"
#include "core/layout.h"
#include "core/status.h"
#include "core/tensor.h"
#include "cpu/cpu.h"

DECLARE_VECTOR_KERNELS(attention);

/* Fastest first. Each file but the first serves both passes. */
static const kernel *const files[] = {split_attention, sm90_attention, sm80_attention,
                                      VECTOR_VARIANTS(attention), NULL};

const kernel_table attention_table = {"attention", files},
                   attention_backward_table = {"attention_backward", files + 1};

/* What both passes read. */
static thin_status describe(attention_problem *p, operand_list *list, thin_tensor *layout_bytes,
                            const thin_layout *layout, const thin_tensor *q, const thin_tensor *k,
                            const thin_tensor *v, const thin_attention_options *options) {
  TRY(check_layout(layout, &p->layout, layout_bytes));
  remember(list, layout_bytes, "the layout");
  return v ? describe_attention(p, list, q, k, v, options) : FAIL(THIN_INVALID, "v is null");
}

thin_status thin_attention(const thin_context *context, const thin_layout *layout, const thin_tensor *q,
                           const thin_tensor *k, const thin_tensor *v, const thin_tensor *o,
                           const thin_tensor *lse, const thin_attention_options *options,
                           const thin_call *call) {
  TRY(check_context(context));
  attention_problem p = {0};
  operand_list list = {0};
  thin_tensor layout_bytes;
  TRY(describe(&p, &list, &layout_bytes, layout, q, k, v, options));
  TRY(add_output(&list, &p.o, o, "o", q->dtype, 4, q->shape));
  if (lse) TRY(add_output(&list, &p.lse, lse, "lse", THIN_F32, 3, q->shape));
  return dispatch(&attention_table, context, q->dtype, tensor_is_empty(q) ? NULL : &p, call);
}

thin_status thin_attention_backward(const thin_context *context, const thin_layout *layout,
                                    const thin_tensor *q, const thin_tensor *k, const thin_tensor *v,
                                    const thin_tensor *o, const thin_tensor *lse,
                                    const thin_attention_gradients *gradients,
                                    const thin_attention_options *options, const thin_call *call) {
  TRY(check_context(context));
  attention_problem p = {0};
  operand_list list = {0};
  thin_tensor layout_bytes;
  thin_attention_gradients of;
  TRY(READ_STRUCT(&of, gradients));
  TRY(describe(&p, &list, &layout_bytes, layout, q, k, v, options));
  TRY(add_input(&list, &p.o, o, "o", q->dtype, 4, q->shape));
  TRY(add_input(&list, &p.lse, lse, "lse", THIN_F32, 3, q->shape));
  TRY(add_input(&list, &p.d_o, of.o, "the gradient of o", q->dtype, 4, q->shape));
  if (of.lse) TRY(add_input(&list, &p.d_lse, of.lse, "the gradient of lse", THIN_F32, 3, q->shape));
  if (of.q) TRY(add_output(&list, &p.dq, of.q, "the gradient of q", q->dtype, 4, q->shape));
  if (of.k || of.v) {
    TRY(add_output(&list, &p.dk, of.k, "the gradient of k", q->dtype, 4, k->shape));
    TRY(add_output(&list, &p.dv, of.v, "the gradient of v", q->dtype, 4, k->shape));
  }
  const bool has_work = !tensor_is_empty(q) && (of.q || of.k);
  return dispatch(&attention_backward_table, context, q->dtype, has_work ? &p : NULL, call);
}
