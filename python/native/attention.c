/* Bindings for attention. Both take (layout, scale, diagonal, key padding mask, q, k, v, o, lse). The scale
 * and the diagonal may be None, and so may the tensors that the library can do without. A diagonal makes the
 * attention causal. The backward pass goes on with (d_o, d_lse, dq, dk, dv). */
#include "binding.h"

static PyObject *attend(python_call *call, bool is_backward) {
  const thin_layout layout = take_layout(call);
  const bool has_scale = !take_none(call);
  const float scale = has_scale ? (float)take_double(call) : 0;
  const bool is_causal = !take_none(call);
  const int64_t diagonal = is_causal ? take_integer(call) : 0;
  const thin_attention_options options = {sizeof options, has_scale ? &scale : NULL,
                                          take_tensor(call, "key_padding_mask"), is_causal,
                                          .diagonal = is_causal ? &diagonal : NULL};
  const thin_tensor *q = take_tensor(call, "q"), *k = take_tensor(call, "k"), *v = take_tensor(call, "v"),
                    *o = take_tensor(call, "o"), *lse = take_tensor(call, "lse");
  if (is_backward) {
    const thin_tensor *d_o = take_tensor(call, "d_o"), *d_lse = take_tensor(call, "d_lse"),
                      *dq = take_tensor(call, "dq"), *dk = take_tensor(call, "dk"),
                      *dv = take_tensor(call, "dv");
    const thin_attention_gradients gradients = {sizeof gradients, d_o, d_lse, dq, dk, dv};
    RUN(thin_attention_backward, &layout, q, k, v, o, lse, &gradients, &options);
  } else {
    RUN(thin_attention, &layout, q, k, v, o, lse, &options);
  }
  return kernel_of(call);
}

OPERATION(attention) { return attend(call, false); }
OPERATION(attention_backward) { return attend(call, true); }

PyMethodDef attention_methods[] = {METHOD(attention), METHOD(attention_backward), {0}};
