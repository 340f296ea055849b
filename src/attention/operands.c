#include "attention/operands.h"

#include <inttypes.h>
#include <math.h>

#include "core/dtype.h"
#include "core/layout.h"
#include "core/status.h"
#include "core/tensor.h"

void remember(operand_list *list, const thin_tensor *tensor, const char *name) {
  list->seen[list->count].tensor = tensor;
  list->seen[list->count++].name = name;
}

thin_status add_input(operand_list *list, thin_tensor *kept, const thin_tensor *given, const char *name,
                      thin_dtype dtype, int rank, const int64_t *shape) {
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

thin_status add_output(operand_list *list, thin_tensor *kept, const thin_tensor *given, const char *name,
                       thin_dtype dtype, int rank, const int64_t *shape) {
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

thin_status describe_attention(attention_problem *p, operand_list *list, const thin_tensor *q,
                               const thin_tensor *k, const thin_tensor *v,
                               const thin_attention_options *options) {
  TRY(check_tensor(q, "q", 4, DTYPES_FLOAT));
  TRY(check_tensor(k, "k", 4, DTYPE_BIT(q->dtype)));
  const int64_t key_shape[] = {q->shape[0], k->shape[1], k->shape[2], q->shape[3]};
  TRY(add_input(list, &p->q, q, "q", q->dtype, 4, q->shape));
  TRY(add_input(list, &p->k, k, "k", q->dtype, 4, key_shape));
  if (v) TRY(add_input(list, &p->v, v, "v", q->dtype, 4, key_shape));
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
