/* Bindings for 2:4 training. */
#include "binding.h"

typedef struct {
  thin_tensor matrix, gradient;
  thin_packed packed, transposed;
  bool has_transposed;
  float strength;
  thin_training_options options;
} training_operands;

/* From two operands: the matrix, and the type that it is rounded to. */
static bool read_matrix(python_call *call, PyObject *const *operands, training_operands *given) {
  int64_t dtype;
  if (!read_tensor(call, operands[0], "matrix", &given->matrix) || !read_integer(operands[1], &dtype))
    return false;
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
OPERATION(prune_and_pack, 4) {
  training_operands given;
  given.has_transposed = operands[3] != Py_None;
  bool read = read_matrix(call, operands, &given) && read_packed(call, operands[2], &given.packed) &&
              (!given.has_transposed || read_packed(call, operands[3], &given.transposed));
  return read ? run_operation(call, call_prune_and_pack, &given) : NULL;
}

/* (matrix, type, strength, gradient) */
OPERATION(decay_pruned, 4) {
  training_operands given;
  bool read = read_matrix(call, operands, &given) && read_float(operands[2], &given.strength) &&
              read_tensor(call, operands[3], "gradient", &given.gradient);
  return read ? run_operation(call, call_decay_pruned, &given) : NULL;
}

/* (side, type). Gives the bytes that a 2:4 square takes, and the device's form. It needs no tensor, since
 * none can be made while PyTorch traces. */
OPERATION(size_square, 2) {
  int64_t side, dtype;
  if (!read_integer(operands[0], &side) || !read_integer(operands[1], &dtype)) return NULL;
  thin_tensor unread = thin_matrix(&side, (thin_dtype)dtype, side, side);
  thin_packed packed = {.size = sizeof packed, .pattern = THIN_2_4};
  if (!raise_unless_ok(thin_pack(call->on->context, &unread, &packed, NULL))) return NULL;
  return Py_BuildValue("LL", (long long)packed.bytes, (long long)packed.form);
}

PyMethodDef training_methods[] = {METHOD(prune_and_pack), METHOD(decay_pruned), METHOD(size_square), {0}};
