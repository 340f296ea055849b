/* Bindings for activation sparsity. */
#include "binding.h"

/* Every product takes (x, y, the other tensors in a tuple, threshold, activation), with None for the tensors
 * that it has no use for. */
enum { X, Y, GATE, UP, DOWN, INDICES, COUNT, GATE_BIAS, UP_BIAS, DOWN_BIAS, TENSORS };

typedef struct {
  thin_tensor storage[TENSORS];
  const thin_tensor *at[TENSORS];
  thin_selection selection;
  float threshold;
  thin_activation activation;
  thin_select_options select;
} gather_operands;

static PyObject *run_product(python_call *call, PyObject *const *operands, library_call operation) {
  static const char *const names[] = {"x",   "y",     "gate",      "up",      "down_t",
                                      "idx", "count", "gate_bias", "up_bias", "down_bias"};
  gather_operands given;
  int64_t activation;
  for (int at = X; at <= Y; at++) {
    given.at[at] = &given.storage[at];
    if (!read_rows(call, operands[at], names[at], &given.storage[at])) return NULL;
  }
  for (int at = GATE; at < TENSORS; at++) {
    PyObject *tensor = PyTuple_GetItem(operands[2], at - GATE);
    if (!tensor || !read_optional_tensor(call, tensor, names[at], &given.storage[at], &given.at[at]))
      return NULL;
  }
  if (!read_float(operands[3], &given.threshold) || !read_integer(operands[4], &activation)) return NULL;
  thin_tensor *count = &given.storage[COUNT];
  if (given.at[COUNT] && count->rank == 0) *count = thin_vector(count->data, count->dtype, 1);
  given.activation = (thin_activation)activation;
  given.selection = (thin_selection){sizeof given.selection, given.at[INDICES], given.at[COUNT]};
  return run_operation(call, operation, &given);
}

static thin_gather_options options_of(const gather_operands *given, int bias) {
  return (thin_gather_options){sizeof(thin_gather_options), given->at[bias], .activation = given->activation};
}

static thin_mlp mlp_of(const gather_operands *given) {
  const thin_tensor *const *at = given->at;
  return (thin_mlp){sizeof(thin_mlp), at[GATE],    at[UP],        at[DOWN],
                    at[GATE_BIAS],    at[UP_BIAS], at[DOWN_BIAS], .activation = given->activation};
}

static thin_status call_gemv(const thin_context *context, void *operands, const thin_call *call) {
  const gather_operands *given = operands;
  thin_gather_options options = options_of(given, UP_BIAS);
  return thin_gather_gemv(context, given->at[X], given->at[UP], &given->selection, given->at[Y], &options,
                          call);
}

static thin_status call_transposed_gemv(const thin_context *context, void *operands, const thin_call *call) {
  const gather_operands *given = operands;
  thin_gather_options options = options_of(given, DOWN_BIAS);
  return thin_gather_transposed_gemv(context, given->at[X], given->at[DOWN], &given->selection, given->at[Y],
                                     &options, call);
}

static thin_status call_mlp(const thin_context *context, void *operands, const thin_call *call) {
  const gather_operands *given = operands;
  thin_mlp mlp = mlp_of(given);
  return thin_gather_mlp(context, given->at[X], &mlp, &given->selection, given->at[Y], call);
}

static thin_status call_threshold_linear(const thin_context *context, void *operands, const thin_call *call) {
  const gather_operands *given = operands;
  thin_gather_options options = options_of(given, DOWN_BIAS);
  return thin_threshold_linear(context, given->at[X], given->at[DOWN], given->threshold, given->at[Y],
                               &options, call);
}

static thin_status call_threshold_mlp(const thin_context *context, void *operands, const thin_call *call) {
  const gather_operands *given = operands;
  thin_mlp mlp = mlp_of(given);
  return thin_threshold_mlp(context, given->at[X], &mlp, given->threshold, given->at[Y], call);
}

OPERATION(gather_gemv, 5) { return run_product(call, operands, call_gemv); }
OPERATION(gather_transposed_gemv, 5) { return run_product(call, operands, call_transposed_gemv); }
OPERATION(gather_mlp, 5) { return run_product(call, operands, call_mlp); }
OPERATION(threshold_linear, 5) { return run_product(call, operands, call_threshold_linear); }
OPERATION(threshold_mlp, 5) { return run_product(call, operands, call_threshold_mlp); }

static thin_status call_select(const thin_context *context, void *operands, const thin_call *call) {
  const gather_operands *given = operands;
  return thin_select(context, &given->storage[X], &given->selection, &given->select, call);
}

/* (scores, indices, count, threshold or None, signed) */
OPERATION(select_neurons, 5) {
  gather_operands given;
  if (!read_rows(call, operands[0], "scores", &given.storage[X]) ||
      !read_tensor(call, operands[1], "idx", &given.storage[INDICES]) ||
      !read_tensor(call, operands[2], "count", &given.storage[COUNT]) ||
      (operands[3] != Py_None && !read_float(operands[3], &given.threshold))) {
    return NULL;
  }
  given.selection = (thin_selection){sizeof given.selection, &given.storage[INDICES], &given.storage[COUNT]};
  given.select = (thin_select_options){sizeof given.select, operands[3] == Py_None ? NULL : &given.threshold,
                                       .is_signed = operands[4] == Py_True};
  return run_operation(call, call_select, &given);
}

PyMethodDef gather_methods[] = {
    METHOD(gather_gemv),
    METHOD(gather_transposed_gemv),
    METHOD(gather_mlp),
    METHOD(threshold_linear),
    METHOD(threshold_mlp),
    METHOD(select_neurons),
    {0},
};
