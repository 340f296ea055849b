/* Bindings for block-sparse tensors. */
#include "binding.h"

#include "block/block.h"

thin_layout take_layout(python_call *call) {
  int64_t fields[6];
  const thin_tensor bytes = take_described_bytes(call, "layout", fields, 6);
  return (thin_layout){sizeof(thin_layout), fields[0],
                       fields[1],           {fields[2], fields[3], fields[4], fields[5]},
                       bytes.data,          (size_t)bytes.shape[0]};
}

/* Building into None only gives the number of bytes. */
OPERATION(build_layout) {
  thin_layout layout = take_layout(call);
  const thin_tensor *mask = take_tensor(call, "mask"), *starts = take_tensor(call, "crow_indices"),
                    *columns = take_tensor(call, "col_indices");
  if (mask) RUN(thin_layout_build, mask, &layout);
  if (!mask) RUN(thin_layout_from_bsr, starts, columns, &layout);
  return call->failed || layout.data ? kernel_of(call) : PyLong_FromSize_t(layout.bytes);
}

OPERATION(block_matmul) {
  const thin_layout layout = take_layout(call);
  const thin_tensor *a = take_tensor(call, "a"), *b = take_tensor(call, "b"), *c = take_tensor(call, "c");
  int64_t form[3]; /* the mode, and the two transpositions */
  read_integers(call, take(call), form, 3);
  const thin_block_matmul_options options = {sizeof options, form[1] != 0, form[2] != 0};
  RUN(thin_block_matmul, &layout, (thin_block_mode)form[0], a, b, c, &options);
  return kernel_of(call);
}

OPERATION(block_softmax) {
  const thin_layout layout = take_layout(call);
  const thin_tensor *x = take_tensor(call, "x"), *y = take_tensor(call, "y");
  const float scale = (float)take_double(call);
  thin_block_softmax_options options = {sizeof options, .scale = &scale, .bias = take_tensor(call, "bias")};
  options.key_padding_mask = take_tensor(call, "key_padding_mask");
  options.attention_mask = take_tensor(call, "attention_mask");
  options.is_causal = take_integer(call) != 0;
  RUN(thin_block_softmax, &layout, x, y, &options);
  return kernel_of(call);
}

OPERATION(block_softmax_backward) {
  const thin_layout layout = take_layout(call);
  const thin_tensor *y = take_tensor(call, "y"), *dy = take_tensor(call, "the gradient"),
                    *dx = take_tensor(call, "dx");
  const float scale = (float)take_double(call);
  const thin_block_softmax_options options = {sizeof options, .scale = &scale};
  RUN(thin_block_softmax_backward, &layout, y, dy, dx, &options);
  return kernel_of(call);
}

FUNCTION(break_even) {
  const thin_device device = take_integer(call) ? THIN_CUDA : THIN_CPU;
  const int dtype = (int)take_integer(call), block = (int)take_integer(call);
  return call->failed ? NULL
                      : Py_BuildValue("dd", block_break_even(device, dtype, block), block_value_cost(block));
}

PyMethodDef block_methods[] = {METHOD(break_even),    METHOD(build_layout),           METHOD(block_matmul),
                               METHOD(block_softmax), METHOD(block_softmax_backward), {0}};
