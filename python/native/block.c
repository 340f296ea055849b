/* Bindings for block-sparse tensors. A layout is (address, bytes, block, capacity, batch, heads, rows,
 * columns). */
#include "binding.h"

typedef struct {
  thin_layout layout;
  thin_tensor tensors[3], masks[3];
  int64_t form[3]; /* mode, and the two transpositions */
  thin_block_softmax_options softmax;
  float scale;
} block_operands;

bool read_layout(PyObject *object, thin_layout *layout) {
  int64_t fields[8];
  if (!read_integers(object, fields, 8)) return false;
  *layout = (thin_layout){sizeof *layout,
                          fields[2],
                          fields[3],
                          {fields[4], fields[5], fields[6], fields[7]},
                          .bytes = (size_t)fields[1]};
  return read_address(PyTuple_GetItem(object, 0), &layout->data);
}

/* Reads a layout and then `tensors` tensors, which are followed by `others` more arguments. */
static bool read_operands(PyObject *const *arguments, Py_ssize_t count, int tensors, int others,
                          block_operands *given) {
  PyObject *const *own = arguments + CALL_ARGUMENTS;
  if (!expect_arguments(count, CALL_ARGUMENTS + 1 + tensors + others) || !read_layout(own[0], &given->layout))
    return false;
  for (int at = 0; at < tensors; at++) {
    if (!read_tensor(own[1 + at], &given->tensors[at])) return false;
  }
  return true;
}

static bool read_scale(PyObject *object, block_operands *given) {
  given->scale = (float)PyFloat_AsDouble(object);
  given->softmax = (thin_block_softmax_options){sizeof given->softmax, .scale = &given->scale};
  return !PyErr_Occurred();
}

static thin_status call_build(const thin_context *context, void *operands, const thin_call *call) {
  block_operands *given = operands;
  return thin_layout_build(context, given->tensors, &given->layout, call);
}

static thin_status call_matmul(const thin_context *context, void *operands, const thin_call *call) {
  const block_operands *given = operands;
  const thin_tensor *t = given->tensors;
  thin_block_matmul_options options = {sizeof options, given->form[1] != 0, given->form[2] != 0};
  return thin_block_matmul(context, &given->layout, (thin_block_mode)given->form[0], t, t + 1, t + 2,
                           &options, call);
}

static thin_status call_softmax(const thin_context *context, void *operands, const thin_call *call) {
  const block_operands *given = operands;
  return thin_block_softmax(context, &given->layout, given->tensors, given->tensors + 1, &given->softmax,
                            call);
}

static thin_status call_softmax_backward(const thin_context *context, void *operands, const thin_call *call) {
  const block_operands *given = operands;
  const thin_tensor *t = given->tensors;
  return thin_block_softmax_backward(context, &given->layout, t, t + 1, t + 2, &given->softmax, call);
}

/* (layout, mask). Building into a null address only gives the number of bytes, in a tuple. */
BINDING(build_layout) {
  block_operands given;
  PyObject *kernel =
      read_operands(arguments, count, 1, 0, &given) ? run_operation(arguments, call_build, &given) : NULL;
  if (!kernel || given.layout.data) return kernel;
  Py_DECREF(kernel);
  return Py_BuildValue("(L)", (long long)given.layout.bytes);
}

/* (layout, a, b, c, (mode, transpose a, transpose b)) */
BINDING(block_matmul) {
  block_operands given;
  bool read =
      read_operands(arguments, count, 3, 1, &given) && read_integers(arguments[count - 1], given.form, 3);
  return read ? run_operation(arguments, call_matmul, &given) : NULL;
}

/* (layout, x, y, scale, bias, key padding mask, attention mask, causal). A mask may be None. */
BINDING(block_softmax) {
  PyObject *const *rest = arguments + CALL_ARGUMENTS + 3;
  block_operands given;
  int64_t is_causal;
  if (!read_operands(arguments, count, 2, 5, &given) || !read_scale(rest[0], &given) ||
      !read_optional_tensor(rest[1], &given.masks[0], &given.softmax.bias) ||
      !read_optional_tensor(rest[2], &given.masks[1], &given.softmax.key_padding_mask) ||
      !read_optional_tensor(rest[3], &given.masks[2], &given.softmax.attention_mask) ||
      !read_integer(rest[4], &is_causal)) {
    return NULL;
  }
  given.softmax.is_causal = is_causal != 0;
  return run_operation(arguments, call_softmax, &given);
}

/* (layout, y, dy, dx, scale) */
BINDING(block_softmax_backward) {
  block_operands given;
  bool read = read_operands(arguments, count, 3, 1, &given) && read_scale(arguments[count - 1], &given);
  return read ? run_operation(arguments, call_softmax_backward, &given) : NULL;
}

PyMethodDef block_methods[] = {
    METHOD("build_layout", build_layout),
    METHOD("block_matmul", block_matmul),
    METHOD("block_softmax", block_softmax),
    METHOD("block_softmax_backward", block_softmax_backward),
    {0},
};
