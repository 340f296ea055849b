/* Bindings for sparse weights. A packed weight is (address, bytes, pattern, type, rows, columns, form), and
 * then, as far as it has them, (blocks, the type of its 8-bit values, whether it quantises x). */
#include "binding.h"

typedef struct {
  thin_tensor dense, result, bias, scale;
  thin_stored stored;
  thin_packed packed;
  thin_linear_options linear;
  thin_prune_options prune;
} weight_operands;

bool read_packed(PyObject *object, thin_packed *packed) {
  int64_t fields[10] = {0};
  Py_ssize_t count = PyTuple_Check(object) ? PyTuple_Size(object) : 0;
  if (!read_integers(object, fields, count == 8 || count == 10 ? count : 7)) return false;
  *packed = (thin_packed){sizeof *packed,
                          (thin_pattern)fields[2],
                          (thin_dtype)fields[3],
                          fields[4],
                          fields[5],
                          fields[6],
                          NULL,
                          (size_t)fields[1],
                          fields[7],
                          (thin_dtype)fields[8],
                          (int32_t)fields[9]};
  return read_address(PyTuple_GetItem(object, 0), &packed->data);
}

/* From four arguments: values, mask, (rows, columns), and the scale or None. */
static bool read_stored(PyObject *const *arguments, thin_stored *stored) {
  int64_t shape[2];
  if (!read_integers(arguments[2], shape, 2)) return false;
  *stored = (thin_stored){.size = sizeof *stored, .rows = shape[0], .columns = shape[1]};
  return read_tensor(arguments[0], &stored->values) && read_tensor(arguments[1], &stored->mask) &&
         (arguments[3] == Py_None || read_tensor(arguments[3], &stored->scale));
}

#define OPERATION(name, function, ...)                                                          \
  static thin_status name(const thin_context *context, void *operands, const thin_call *call) { \
    weight_operands *given = operands;                                                          \
    return function(context, __VA_ARGS__, call);                                                \
  }

OPERATION(call_prune, thin_prune, &given->dense, &given->result, &given->prune)
OPERATION(call_pack, thin_pack, &given->dense, &given->packed)
OPERATION(call_quantize, thin_quantize, &given->dense, &given->result, &given->scale)
OPERATION(call_pack_quantized, thin_pack_quantized, &given->dense, &given->scale, &given->packed)
OPERATION(call_unpack, thin_unpack, &given->packed, &given->result)
OPERATION(call_import, thin_import, &given->stored, &given->packed)
OPERATION(call_export, thin_export, &given->packed, &given->stored)
OPERATION(call_linear, thin_linear, &given->dense, &given->packed, &given->result, &given->linear)

/* (weight, pruned, pattern, sparsity) */
BINDING(prune) {
  PyObject *const *own = arguments + CALL_ARGUMENTS;
  weight_operands given;
  int64_t pattern;
  if (!expect_arguments(count, CALL_ARGUMENTS + 4) || !read_tensor(own[0], &given.dense) ||
      !read_tensor(own[1], &given.result) || !read_integer(own[2], &pattern)) {
    return NULL;
  }
  given.prune = (thin_prune_options){
      .size = sizeof given.prune, .pattern = (thin_pattern)pattern, .sparsity = PyFloat_AsDouble(own[3])};
  return PyErr_Occurred() ? NULL : run_operation(arguments, call_prune, &given);
}

/* Packing into a null address only sizes the weight, and gives (bytes, rows, columns, form, blocks). */
static PyObject *run_packing(PyObject *const *arguments, operation_call operation, weight_operands *given) {
  PyObject *kernel = run_operation(arguments, operation, given);
  if (!kernel || given->packed.data) return kernel;
  Py_DECREF(kernel);
  const thin_packed *sized = &given->packed;
  return Py_BuildValue("LLLLL", (long long)sized->bytes, (long long)sized->rows, (long long)sized->columns,
                       (long long)sized->form, (long long)sized->blocks);
}

/* (packed, weight) */
BINDING(pack) {
  PyObject *const *own = arguments + CALL_ARGUMENTS;
  weight_operands given;
  bool read = expect_arguments(count, CALL_ARGUMENTS + 2) && read_packed(own[0], &given.packed) &&
              read_tensor(own[1], &given.dense);
  return read ? run_packing(arguments, call_pack, &given) : NULL;
}

/* (matrix, values, scale) */
BINDING(quantize) {
  PyObject *const *own = arguments + CALL_ARGUMENTS;
  weight_operands given;
  bool read = expect_arguments(count, CALL_ARGUMENTS + 3) && read_tensor(own[0], &given.dense) &&
              read_tensor(own[1], &given.result) && read_tensor(own[2], &given.scale);
  return read ? run_operation(arguments, call_quantize, &given) : NULL;
}

/* (packed, values, scale) */
BINDING(pack_quantized) {
  PyObject *const *own = arguments + CALL_ARGUMENTS;
  weight_operands given;
  bool read = expect_arguments(count, CALL_ARGUMENTS + 3) && read_packed(own[0], &given.packed) &&
              read_tensor(own[1], &given.dense) && read_tensor(own[2], &given.scale);
  return read ? run_packing(arguments, call_pack_quantized, &given) : NULL;
}

/* (packed, weight) */
BINDING(unpack) {
  PyObject *const *own = arguments + CALL_ARGUMENTS;
  weight_operands given;
  bool read = expect_arguments(count, CALL_ARGUMENTS + 2) && read_packed(own[0], &given.packed) &&
              read_tensor(own[1], &given.result);
  return read ? run_operation(arguments, call_unpack, &given) : NULL;
}

static bool read_packed_and_stored(PyObject *const *arguments, Py_ssize_t count, weight_operands *given) {
  PyObject *const *own = arguments + CALL_ARGUMENTS;
  return expect_arguments(count, CALL_ARGUMENTS + 5) && read_packed(own[0], &given->packed) &&
         read_stored(own + 1, &given->stored);
}

/* Both take (packed, values, mask, shape, scale or None). */
BINDING(import_stored) {
  weight_operands given;
  return read_packed_and_stored(arguments, count, &given) ? run_packing(arguments, call_import, &given)
                                                          : NULL;
}

BINDING(export_stored) {
  weight_operands given;
  return read_packed_and_stored(arguments, count, &given) ? run_operation(arguments, call_export, &given)
                                                          : NULL;
}

/* (x, packed, y, bias or None, activation, the scale of x or None) */
BINDING(linear) {
  PyObject *const *own = arguments + CALL_ARGUMENTS;
  weight_operands given;
  given.linear = (thin_linear_options){.size = sizeof given.linear};
  int64_t activation;
  if (!expect_arguments(count, CALL_ARGUMENTS + 6) || !read_tensor(own[0], &given.dense) ||
      !read_packed(own[1], &given.packed) || !read_tensor(own[2], &given.result) ||
      !read_optional_tensor(own[3], &given.bias, &given.linear.bias) || !read_integer(own[4], &activation) ||
      !read_optional_tensor(own[5], &given.scale, &given.linear.x_scale)) {
    return NULL;
  }
  given.linear.activation = (thin_activation)activation;
  return run_operation(arguments, call_linear, &given);
}

PyMethodDef weight_methods[] = {
    METHOD("prune", prune),
    METHOD("pack", pack),
    METHOD("quantize", quantize),
    METHOD("pack_quantized", pack_quantized),
    METHOD("unpack", unpack),
    METHOD("import_stored", import_stored),
    METHOD("export_stored", export_stored),
    METHOD("linear", linear),
    {0},
};
