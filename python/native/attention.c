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

static bool read_operands(PyObject *const *arguments, Py_ssize_t count, int tensors,
                          attention_operands *given) {
  PyObject *const *own = arguments + CALL_ARGUMENTS;
  if (!expect_arguments(count, CALL_ARGUMENTS + 3 + tensors) || !read_layout(own[0], &given->layout))
    return false;
  for (int at = 0; at < tensors; at++) {
    if (!read_optional_tensor(own[3 + at], &given->storage[at], &given->tensors[at])) return false;
  }
  const bool has_scale = own[1] != Py_None, is_causal = own[2] != Py_None;
  given->options = (thin_attention_options){sizeof given->options, has_scale ? &given->scale : NULL,
                                            given->tensors[KEY_PADDING_MASK], is_causal,
                                            .diagonal = is_causal ? &given->diagonal : NULL};
  if (has_scale) given->scale = (float)PyFloat_AsDouble(own[1]);
  return !PyErr_Occurred() && (!is_causal || read_integer(own[2], &given->diagonal));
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

BINDING(attention) {
  attention_operands given;
  return read_operands(arguments, count, FORWARD_TENSORS, &given)
             ? run_operation(arguments, call_forward, &given)
             : NULL;
}

BINDING(attention_backward) {
  attention_operands given;
  return read_operands(arguments, count, BACKWARD_TENSORS, &given)
             ? run_operation(arguments, call_backward, &given)
             : NULL;
}

PyMethodDef attention_methods[] = {
    METHOD("attention", attention),
    METHOD("attention_backward", attention_backward),
    {0},
};
