/* Bindings for block-sparse tensors. */
#include "binding.h"

#include "block/block.h"

typedef struct {
  thin_layout layout;
  thin_tensor tensors[3], masks[3];
  int64_t form[3]; /* mode, and the two transpositions */
  thin_block_softmax_options softmax;
  float scale;
} block_operands;

bool read_layout(python_call *call, PyObject *pair, thin_layout *layout) {
  PyObject *descriptor;
  int64_t fields[6];
  void *data;
  size_t bytes;
  if (!read_described_bytes(call, pair, "layout", &data, &bytes, &descriptor) ||
      !read_integers(descriptor, fields, 6)) {
    return false;
  }
  *layout = (thin_layout){sizeof *layout, fields[0], fields[1], {fields[2], fields[3], fields[4], fields[5]},
                          data,           bytes};
  return true;
}

/* Reads a layout, and then a tensor for each name before the first null. */
static bool read_operands(python_call *call, PyObject *const *operands, const char *const names[3],
                          block_operands *given) {
  if (!read_layout(call, operands[0], &given->layout)) return false;
  for (int at = 0; at < 3 && names[at]; at++) {
    if (!read_tensor(call, operands[1 + at], names[at], &given->tensors[at])) return false;
  }
  return true;
}

static bool read_scale(PyObject *object, block_operands *given) {
  given->softmax = (thin_block_softmax_options){sizeof given->softmax, .scale = &given->scale};
  return read_float(object, &given->scale);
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

/* (layout, mask). Building into None only gives the number of bytes. */
OPERATION(build_layout, 2) {
  block_operands given;
  if (!read_operands(call, operands, (const char *[3]){"mask"}, &given)) return NULL;
  PyObject *name = run_operation(call, call_build, &given);
  if (!name || given.layout.data) return name;
  Py_DECREF(name);
  return PyLong_FromSize_t(given.layout.bytes);
}

/* (layout, a, b, c, (mode, transpose a, transpose b)) */
OPERATION(block_matmul, 5) {
  block_operands given;
  bool read = read_operands(call, operands, (const char *[3]){"a", "b", "c"}, &given) &&
              read_integers(operands[4], given.form, 3);
  return read ? run_operation(call, call_matmul, &given) : NULL;
}

/* (layout, x, y, scale, bias, key padding mask, attention mask, causal). A mask may be None. */
OPERATION(block_softmax, 8) {
  block_operands given;
  thin_block_softmax_options *options = &given.softmax;
  int64_t is_causal;
  if (!read_operands(call, operands, (const char *[3]){"x", "y"}, &given) ||
      !read_scale(operands[3], &given) ||
      !read_optional_tensor(call, operands[4], "bias", &given.masks[0], &options->bias) ||
      !read_optional_tensor(call, operands[5], "key_padding_mask", &given.masks[1],
                            &options->key_padding_mask) ||
      !read_optional_tensor(call, operands[6], "attention_mask", &given.masks[2], &options->attention_mask) ||
      !read_integer(operands[7], &is_causal)) {
    return NULL;
  }
  options->is_causal = is_causal != 0;
  return run_operation(call, call_softmax, &given);
}

/* (layout, y, dy, dx, scale) */
OPERATION(block_softmax_backward, 5) {
  block_operands given;
  bool read = read_operands(call, operands, (const char *[3]){"y", "the gradient", "dx"}, &given) &&
              read_scale(operands[4], &given);
  return read ? run_operation(call, call_softmax_backward, &given) : NULL;
}

/* (whether on a GPU, type, block size). Gives block_break_even and block_value_cost. */
FUNCTION(break_even) {
  int64_t dtype, block;
  if (!expect_arguments(count, 3) || !read_integer(arguments[1], &dtype) ||
      !read_integer(arguments[2], &block))
    return NULL;
  const thin_device device = arguments[0] == Py_True ? THIN_CUDA : THIN_CPU;
  return Py_BuildValue("dd", block_break_even(device, (thin_dtype)dtype, (int)block),
                       block_value_cost((int)block));
}

PyMethodDef block_methods[] = {
    METHOD(break_even),    METHOD(build_layout),           METHOD(block_matmul),
    METHOD(block_softmax), METHOD(block_softmax_backward), {0},
};
