/* Bindings for activation sparsity. */
#include "binding.h"

typedef enum { GEMV, TRANSPOSED_GEMV, MLP, THRESHOLD_LINEAR, THRESHOLD_MLP } product;

/* Every product takes the same arguments, with None for the tensors that it has no use for. */
static PyObject *multiply(python_call *call, product kind) {
  const thin_tensor *x = take_rows(call, "x"), *y = take_rows(call, "y"), *gate = take_tensor(call, "gate"),
                    *up = take_tensor(call, "up"), *down = take_tensor(call, "down_t"),
                    *indices = take_tensor(call, "idx");
  thin_tensor *count = take_tensor(call, "count");
  if (count && count->rank == 0) *count = thin_vector(count->data, count->dtype, 1);
  const thin_tensor *gate_bias = take_tensor(call, "gate_bias"), *up_bias = take_tensor(call, "up_bias"),
                    *down_bias = take_tensor(call, "down_bias");
  const float threshold = (float)take_double(call);
  const thin_activation activation = (thin_activation)take_integer(call);

  const thin_selection selection = {sizeof selection, indices, count};
  const thin_gather_options options = {sizeof options, kind == GEMV ? up_bias : down_bias,
                                       .activation = activation};
  const thin_mlp mlp = {sizeof mlp, gate, up, down, gate_bias, up_bias, down_bias, .activation = activation};
  if (kind == GEMV) RUN(thin_gather_gemv, x, up, &selection, y, &options);
  if (kind == TRANSPOSED_GEMV) RUN(thin_gather_transposed_gemv, x, down, &selection, y, &options);
  if (kind == MLP) RUN(thin_gather_mlp, x, &mlp, &selection, y);
  if (kind == THRESHOLD_LINEAR) RUN(thin_threshold_linear, x, down, threshold, y, &options);
  if (kind == THRESHOLD_MLP) RUN(thin_threshold_mlp, x, &mlp, threshold, y);
  return kernel_of(call);
}

OPERATION(gather_gemv) { return multiply(call, GEMV); }
OPERATION(gather_transposed_gemv) { return multiply(call, TRANSPOSED_GEMV); }
OPERATION(gather_mlp) { return multiply(call, MLP); }
OPERATION(threshold_linear) { return multiply(call, THRESHOLD_LINEAR); }
OPERATION(threshold_mlp) { return multiply(call, THRESHOLD_MLP); }

OPERATION(select_neurons) {
  const thin_tensor *scores = take_rows(call, "scores"), *indices = take_tensor(call, "idx");
  const thin_selection selection = {sizeof selection, indices, take_tensor(call, "count")};
  const bool has_threshold = !take_none(call);
  const float threshold = has_threshold ? (float)take_double(call) : 0;
  const thin_select_options options = {sizeof options, has_threshold ? &threshold : NULL,
                                       .is_signed = take_integer(call) != 0};
  RUN(thin_select, scores, &selection, &options);
  return kernel_of(call);
}

PyMethodDef gather_methods[] = {METHOD(gather_gemv),
                                METHOD(gather_transposed_gemv),
                                METHOD(gather_mlp),
                                METHOD(threshold_linear),
                                METHOD(threshold_mlp),
                                METHOD(select_neurons),
                                {0}};
