/* Activation sparsity. */
#include "binding.h"

/* Every product takes the same operands, with None for those that it has no use for: these tensors, then the
 * threshold and the activation. */
enum { X, Y, GATE, UP, DOWN, INDICES, COUNT, GATE_BIAS, UP_BIAS, DOWN_BIAS, TENSORS };

typedef struct {
  thin_tensor storage[TENSORS];
  const thin_tensor *at[TENSORS];
  thin_selection selection;
  float threshold;
  thin_activation activation;
  thin_select_options select;
} gather_operands;

static bool read_float(PyObject *object, float *value) {
  *value = (float)PyFloat_AsDouble(object);
  return *value != -1 || !PyErr_Occurred();
}

static PyObject *run_product(PyObject *const *arguments, Py_ssize_t count, operation_call operation) {
  PyObject *const *own = arguments + CALL_ARGUMENTS;
  gather_operands given;
  int64_t activation;
  if (!expect_arguments(count, CALL_ARGUMENTS + TENSORS + 2)) return NULL;
  for (int tensor = 0; tensor < TENSORS; tensor++) {
    if (!read_optional_tensor(own[tensor], &given.storage[tensor], &given.at[tensor])) return NULL;
  }
  if (!read_float(own[TENSORS], &given.threshold) || !read_integer(own[TENSORS + 1], &activation))
    return NULL;
  given.activation = (thin_activation)activation;
  given.selection = (thin_selection){sizeof given.selection, given.at[INDICES], given.at[COUNT]};
  return run_operation(arguments, operation, &given);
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

BINDING(gather_gemv) { return run_product(arguments, count, call_gemv); }
BINDING(gather_transposed_gemv) { return run_product(arguments, count, call_transposed_gemv); }
BINDING(gather_mlp) { return run_product(arguments, count, call_mlp); }
BINDING(threshold_linear) { return run_product(arguments, count, call_threshold_linear); }
BINDING(threshold_mlp) { return run_product(arguments, count, call_threshold_mlp); }

static thin_status call_select(const thin_context *context, void *operands, const thin_call *call) {
  const gather_operands *given = operands;
  return thin_select(context, &given->storage[X], &given->selection, &given->select, call);
}

/* (scores, indices, count, threshold or None, signed) */
BINDING(select_neurons) {
  PyObject *const *own = arguments + CALL_ARGUMENTS;
  gather_operands given;
  if (!expect_arguments(count, CALL_ARGUMENTS + 5) || !read_tensor(own[0], &given.storage[X]) ||
      !read_tensor(own[1], &given.storage[INDICES]) || !read_tensor(own[2], &given.storage[COUNT]) ||
      (own[3] != Py_None && !read_float(own[3], &given.threshold))) {
    return NULL;
  }
  given.selection = (thin_selection){sizeof given.selection, &given.storage[INDICES], &given.storage[COUNT]};
  given.select = (thin_select_options){sizeof given.select, own[3] == Py_None ? NULL : &given.threshold,
                                       .is_signed = own[4] == Py_True};
  return run_operation(arguments, call_select, &given);
}

PyMethodDef gather_methods[] = {
    METHOD("gather_gemv", gather_gemv),
    METHOD("gather_transposed_gemv", gather_transposed_gemv),
    METHOD("gather_mlp", gather_mlp),
    METHOD("threshold_linear", threshold_linear),
    METHOD("threshold_mlp", threshold_mlp),
    METHOD("select_neurons", select_neurons),
    {0},
};
