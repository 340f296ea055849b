/* Bindings for 2:4 training. */
#include "binding.h"

typedef struct {
  thin_tensor matrix, gradient;
  thin_packed packed, transposed;
  bool has_transposed;
  float strength;
  thin_training_options options;
} training_operands;

/* From two arguments: the matrix, and the type that it is rounded to. */
static bool read_matrix(PyObject *const *arguments, training_operands *given) {
  int64_t dtype;
  if (!read_tensor(arguments[0], &given->matrix) || !read_integer(arguments[1], &dtype)) return false;
  given->options = (thin_training_options){.size = sizeof given->options, .dtype = (thin_dtype)dtype};
  return true;
}

static thin_status call_prune_and_pack(const thin_context *context, void *operands, const thin_call *call) {
  training_operands *given = operands;
  return thin_prune_and_pack(context, &given->matrix, &given->packed,
                             given->has_transposed ? &given->transposed : NULL, &given->options, call);
}

static thin_status call_decay_pruned(const thin_context *context, void *operands, const thin_call *call) {
  training_operands *given = operands;
  return thin_decay_pruned(context, &given->matrix, given->strength, &given->gradient, &given->options, call);
}

/* (matrix, type, packed, transposed or None) */
BINDING(prune_and_pack) {
  PyObject *const *own = arguments + CALL_ARGUMENTS;
  training_operands given;
  if (!expect_arguments(count, CALL_ARGUMENTS + 4) || !read_matrix(own, &given) ||
      !read_packed(own[2], &given.packed)) {
    return NULL;
  }
  given.has_transposed = own[3] != Py_None;
  if (given.has_transposed && !read_packed(own[3], &given.transposed)) return NULL;
  return run_operation(arguments, call_prune_and_pack, &given);
}

/* (matrix, type, strength, gradient) */
BINDING(decay_pruned) {
  PyObject *const *own = arguments + CALL_ARGUMENTS;
  training_operands given;
  if (!expect_arguments(count, CALL_ARGUMENTS + 4) || !read_matrix(own, &given) ||
      !read_tensor(own[3], &given.gradient)) {
    return NULL;
  }
  given.strength = (float)PyFloat_AsDouble(own[2]);
  return PyErr_Occurred() ? NULL : run_operation(arguments, call_decay_pruned, &given);
}

PyMethodDef training_methods[] = {
    METHOD("prune_and_pack", prune_and_pack),
    METHOD("decay_pruned", decay_pruned),
    {0},
};
