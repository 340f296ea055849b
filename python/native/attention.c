/* Bindings for attention. Both take (layout, scale, diagonal) and then tensors, in the order below. The scale
 * and the diagonal may be None, and so may the tensors that the library can do without. A diagonal makes the
 * attention causal. */
#include "binding.h"

enum { KEY_PADDING_MASK, Q, K, V, O, LSE, FORWARD_TENSORS };
enum { D_O = FORWARD_TENSORS, D_LSE, DQ, DK, DV, BACKWARD_TENSORS };

typedef struct {
  thin_layout layout;
  thin_tensor storage[BACKWARD_TENSORS];
  const thin_tensor *tensors[BACKWARD_TENSORS];
  thin_attention_options options;
  float scale;
  int64_t diagonal;
} attention_operands;

static bool read_operands(python_call *call, PyObject *const *operands, int tensors,
                          attention_operands *given) {
  static const char *const names[] = {
      "key_padding_mask", "q", "k", "v", "o", "lse", "d_o", "d_lse", "dq", "dk", "dv"};
  if (!read_layout(call, operands[0], &given->layout)) return false;
  for (int at = 0; at < tensors; at++) {
    if (!read_optional_tensor(call, operands[3 + at], names[at], &given->storage[at], &given->tensors[at]))
      return false;
  }
  const bool has_scale = operands[1] != Py_None, is_causal = operands[2] != Py_None;
  given->options = (thin_attention_options){sizeof given->options, has_scale ? &given->scale : NULL,
                                            given->tensors[KEY_PADDING_MASK], is_causal,
                                            .diagonal = is_causal ? &given->diagonal : NULL};
  return (!has_scale || read_float(operands[1], &given->scale)) &&
         (!is_causal || read_integer(operands[2], &given->diagonal));
}

static thin_status call_forward(const thin_context *context, void *operands, const thin_call *call) {
  const attention_operands *given = operands;
  const thin_tensor *const *t = given->tensors;
  return thin_attention(context, &given->layout, t[Q], t[K], t[V], t[O], t[LSE], &given->options, call);
}

static thin_status call_backward(const thin_context *context, void *operands, const thin_call *call) {
  const attention_operands *given = operands;
  const thin_tensor *const *t = given->tensors;
  const thin_attention_gradients gradients = {sizeof gradients, t[D_O], t[D_LSE], t[DQ], t[DK], t[DV]};
  return thin_attention_backward(context, &given->layout, t[Q], t[K], t[V], t[O], t[LSE], &gradients,
                                 &given->options, call);
}

OPERATION(attention, 3 + FORWARD_TENSORS) {
  attention_operands given;
  bool read = read_operands(call, operands, FORWARD_TENSORS, &given);
  return read ? run_operation(call, call_forward, &given) : NULL;
}

OPERATION(attention_backward, 3 + BACKWARD_TENSORS) {
  attention_operands given;
  bool read = read_operands(call, operands, BACKWARD_TENSORS, &given);
  return read ? run_operation(call, call_backward, &given) : NULL;
}

PyMethodDef attention_methods[] = {METHOD(attention), METHOD(attention_backward), {0}};
