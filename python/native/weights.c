/* Bindings for sparse weights. */
#include "binding.h"

typedef struct {
  thin_tensor dense, result, bias, scale;
  thin_stored stored;
  thin_packed packed;
  thin_linear_options linear;
} weight_operands;

bool read_packed(python_call *call, PyObject *pair, thin_packed *packed) {
  PyObject *descriptor;
  int64_t fields[8];
  void *data;
  size_t bytes;
  if (!read_described_bytes(call, pair, "weight", &data, &bytes, &descriptor) ||
      !read_integers(descriptor, fields, 8)) {
    return false;
  }
  *packed = (thin_packed){.size = sizeof *packed,
                          .pattern = (thin_pattern)fields[0],
                          .dtype = (thin_dtype)fields[1],
                          .rows = fields[2],
                          .columns = fields[3],
                          .form = fields[4],
                          .data = data,
                          .bytes = bytes,
                          .blocks = fields[5],
                          .value_dtype = (thin_dtype)fields[6],
                          .quantizes_x = (int32_t)fields[7]};
  return true;
}

#define CALL(name, function, ...)                                                               \
  static thin_status name(const thin_context *context, void *operands, const thin_call *call) { \
    weight_operands *given = operands;                                                          \
    return function(context, __VA_ARGS__, call);                                                \
  }

CALL(call_pack, thin_pack, &given->dense, &given->packed)
CALL(call_quantize, thin_quantize, &given->dense, &given->result, &given->scale)
CALL(call_pack_quantized, thin_pack_quantized, &given->dense, &given->scale, &given->packed)
CALL(call_unpack, thin_unpack, &given->packed, &given->result)
CALL(call_import, thin_import, &given->stored, &given->packed)
CALL(call_export, thin_export, &given->packed, &given->stored)
CALL(call_linear, thin_linear, &given->dense, &given->packed, &given->result, &given->linear)

/* Packing into None only sizes the weight, and gives (bytes, rows, columns, form, blocks). */
static PyObject *run_packing(const python_call *call, library_call operation, weight_operands *given) {
  PyObject *kernel = run_operation(call, operation, given);
  if (!kernel || given->packed.data) return kernel;
  Py_DECREF(kernel);
  const thin_packed *sized = &given->packed;
  return Py_BuildValue("LLLLL", (long long)sized->bytes, (long long)sized->rows, (long long)sized->columns,
                       (long long)sized->form, (long long)sized->blocks);
}

/* (packed, weight) */
OPERATION(pack, 2) {
  weight_operands given;
  bool read =
      read_packed(call, operands[0], &given.packed) && read_tensor(call, operands[1], "weight", &given.dense);
  return read ? run_packing(call, call_pack, &given) : NULL;
}

/* (weight, values, scale) */
OPERATION(quantize, 3) {
  weight_operands given;
  bool read = read_tensor(call, operands[0], "weight", &given.dense) &&
              read_tensor(call, operands[1], "values", &given.result) &&
              read_tensor(call, operands[2], "scale", &given.scale);
  return read ? run_operation(call, call_quantize, &given) : NULL;
}

/* (packed, weight, scale) */
OPERATION(pack_quantized, 3) {
  weight_operands given;
  bool read = read_packed(call, operands[0], &given.packed) &&
              read_tensor(call, operands[1], "weight", &given.dense) &&
              read_tensor(call, operands[2], "scale", &given.scale);
  return read ? run_packing(call, call_pack_quantized, &given) : NULL;
}

/* (packed, dense) */
OPERATION(unpack, 2) {
  weight_operands given;
  bool read =
      read_packed(call, operands[0], &given.packed) && read_tensor(call, operands[1], "dense", &given.result);
  return read ? run_operation(call, call_unpack, &given) : NULL;
}

/* From (packed, values, mask, (rows, columns), scale or None). */
static bool read_packed_and_stored(python_call *call, PyObject *const *operands, weight_operands *given) {
  int64_t shape[2];
  if (!read_packed(call, operands[0], &given->packed) || !read_integers(operands[3], shape, 2)) return false;
  thin_stored *stored = &given->stored;
  *stored = (thin_stored){.size = sizeof *stored, .rows = shape[0], .columns = shape[1]};
  return read_tensor(call, operands[1], "values", &stored->values) &&
         read_tensor(call, operands[2], "mask", &stored->mask) &&
         (operands[4] == Py_None || read_tensor(call, operands[4], "scale", &stored->scale));
}

OPERATION(import_stored, 5) {
  weight_operands given;
  return read_packed_and_stored(call, operands, &given) ? run_packing(call, call_import, &given) : NULL;
}

OPERATION(export_stored, 5) {
  weight_operands given;
  return read_packed_and_stored(call, operands, &given) ? run_operation(call, call_export, &given) : NULL;
}

/* (x, packed, y, bias or None, activation, the scale of x or None) */
OPERATION(linear, 6) {
  weight_operands given;
  given.linear = (thin_linear_options){.size = sizeof given.linear};
  int64_t activation;
  if (!read_rows(call, operands[0], "x", &given.dense) || !read_packed(call, operands[1], &given.packed) ||
      !read_rows(call, operands[2], "y", &given.result) ||
      !read_optional_tensor(call, operands[3], "bias", &given.bias, &given.linear.bias) ||
      !read_integer(operands[4], &activation) ||
      !read_optional_tensor(call, operands[5], "x_scale", &given.scale, &given.linear.x_scale)) {
    return NULL;
  }
  given.linear.activation = (thin_activation)activation;
  return run_operation(call, call_linear, &given);
}

PyMethodDef weight_methods[] = {
    METHOD(pack),          METHOD(quantize),      METHOD(pack_quantized), METHOD(unpack),
    METHOD(import_stored), METHOD(export_stored), METHOD(linear),         {0},
};
