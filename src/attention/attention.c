/* thin_attention and its backward pass: check, choose, launch. */
#include "attention/attention.h"

#include <inttypes.h>
#include <math.h>

#include "core/dtype.h"
#include "core/layout.h"
#include "core/status.h"
#include "core/tensor.h"
#include "cpu/cpu.h"

DECLARE_VECTOR_KERNELS(attention);

/* Fastest first. Each kernel serves both passes. */
static const kernel *const files[] = {sm90_attention, sm80_attention, VECTOR_VARIANTS(attention), NULL};

const kernel_table attention_table = {"attention", files},
                   attention_backward_table = {"attention_backward", files};

/* The tensors of a call that have been checked so far. Inputs come first. */
typedef struct {
  struct {
    const thin_tensor *tensor;
    const char *name;
  } seen[12];
  int count;
} operand_list;

static void remember(operand_list *list, const thin_tensor *tensor, const char *name) {
  list->seen[list->count].tensor = tensor;
  list->seen[list->count++].name = name;
}

static thin_status add_input(operand_list *list, thin_tensor *kept, const thin_tensor *given,
                             const char *name, thin_dtype dtype, int rank, const int64_t *shape) {
  static const char *const axes[] = {"batch entries", "heads", "tokens", "elements to a head"};
  TRY(check_tensor(given, name, rank, DTYPE_BIT(dtype)));
  for (int axis = 0; axis < rank; axis++) {
    if (given->shape[axis] == shape[axis]) continue;
    return FAIL(THIN_INVALID, "%s has %" PRId64 " %s; expected %" PRId64, name, given->shape[axis],
                axes[rank == 2 ? 2 * axis : axis], shape[axis]);
  }
  *kept = *given;
  remember(list, kept, name);
  return THIN_OK;
}

static thin_status add_output(operand_list *list, thin_tensor *kept, const thin_tensor *given,
                              const char *name, thin_dtype dtype, int rank, const int64_t *shape) {
  TRY(add_input(list, kept, given, name, dtype, rank, shape));
  TRY(check_writable(kept, name));
  for (int at = 0; at < list->count - 1; at++)
    TRY(check_apart(kept, name, list->seen[at].tensor, list->seen[at].name));
  return THIN_OK;
}

static thin_status check_sizes(const layout_view *layout, const thin_tensor *q, const thin_tensor *k) {
  const int64_t heads = q->shape[1], key_heads = k->shape[1], size = q->shape[3];
  if (size < 8 || size > MAX_HEAD_SIZE || size % 8 != 0) {
    return FAIL(THIN_UNSUPPORTED, "the head size is %" PRId64 "; expected a multiple of 8, up to %d", size,
                MAX_HEAD_SIZE);
  }
  if (heads != key_heads && (key_heads == 0 || heads == 0 || heads % key_heads != 0)) {
    return FAIL(THIN_INVALID, "q has %" PRId64 " heads, which is no multiple of the %" PRId64 " of k", heads,
                key_heads);
  }
  for (int side = BY_ROW; side <= BY_COLUMN; side++) {
    const int64_t tokens = (side == BY_ROW ? q : k)->shape[2],
                  most = (int64_t)layout->lengths[side] * layout->block;
    if (divide_up(tokens, layout->block) == layout->lengths[side]) continue;
    return FAIL(THIN_INVALID, "%s has %" PRId64 " tokens, and the layout is for %" PRId64 " to %" PRId64,
                side == BY_ROW ? "q" : "k", tokens, most - layout->block + 1, most);
  }
  return check_planes(layout, q->shape[0], heads);
}

static thin_status read_options(attention_problem *p, operand_list *list,
                                const thin_attention_options *options) {
  thin_attention_options settings;
  TRY_READ_RESERVING(&settings, options);
  const int queries = p->lengths[BY_ROW], keys = p->lengths[BY_COLUMN];
  p->scale = settings.scale ? *settings.scale : (float)(1 / sqrt(p->size));
  p->scale_log2 = p->scale * LOG2_E;
  if (!isnormal(p->scale_log2) || p->scale < 0)
    return FAIL(THIN_INVALID, "the scale is %g; expected a positive, finite number", p->scale);
  if (settings.diagonal && !settings.is_causal)
    return FAIL(THIN_INVALID, "a diagonal is given, but the attention is not causal");
  const int64_t diagonal = settings.diagonal    ? *settings.diagonal
                           : settings.is_causal ? keys - queries
                                                : keys;
  p->diagonal = (int32_t)larger(-queries, smaller(diagonal, keys));
  if (!settings.key_padding_mask) return THIN_OK;
  return add_input(list, &p->key_mask, settings.key_padding_mask, "key_padding_mask", THIN_U8, 2,
                   (int64_t[]){p->batch, keys});
}

/* What both passes read. */
static thin_status describe(attention_problem *p, operand_list *list, thin_tensor *layout_bytes,
                            const thin_layout *layout, const thin_tensor *q, const thin_tensor *k,
                            const thin_tensor *v, const thin_attention_options *options) {
  TRY(check_layout(layout, &p->layout, layout_bytes));
  remember(list, layout_bytes, "the layout");
  TRY(check_tensor(q, "q", 4, DTYPES_FLOAT));
  TRY(check_tensor(k, "k", 4, DTYPE_BIT(q->dtype)));
  const int64_t key_shape[] = {q->shape[0], k->shape[1], k->shape[2], q->shape[3]};
  TRY(add_input(list, &p->q, q, "q", q->dtype, 4, q->shape));
  TRY(add_input(list, &p->k, k, "k", q->dtype, 4, key_shape));
  TRY(add_input(list, &p->v, v, "v", q->dtype, 4, key_shape));
  TRY(check_sizes(&p->layout, q, k));
  p->batch = (int32_t)q->shape[0];
  p->heads = (int32_t)q->shape[1];
  p->key_heads = (int32_t)k->shape[1];
  p->group = p->key_heads ? p->heads / p->key_heads : 1;
  p->size = (int32_t)q->shape[3];
  p->lengths[BY_ROW] = (int32_t)q->shape[2];
  p->lengths[BY_COLUMN] = (int32_t)k->shape[2];
  return read_options(p, list, options);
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
