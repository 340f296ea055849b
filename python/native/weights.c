/* Bindings for sparse weights. */
#include "binding.h"

static thin_packed take_packed(python_call *call) {
  int64_t fields[10];
  const thin_tensor bytes = take_described_bytes(call, "weight", fields, 10);
  return (thin_packed){sizeof(thin_packed),
                       (thin_pattern)fields[0],
                       (thin_dtype)fields[1],
                       fields[2],
                       fields[3],
                       fields[4],
                       bytes.data,
                       (size_t)bytes.shape[0],
                       fields[5],
                       (thin_dtype)fields[6],
                       .quantizes_x = (int32_t)fields[7],
                       .group_size = fields[8],
                       .experts = fields[9]};
}

/* From (values, mask, (rows, columns), scale or None). */
static thin_stored take_stored(python_call *call) {
  const thin_tensor *values = take_tensor(call, "values"), *mask = take_tensor(call, "mask"), absent = {0};
  int64_t shape[2];
  read_integers(call, take(call), shape, 2);
  const thin_tensor *scale = take_tensor(call, "scale");
  return (thin_stored){sizeof(thin_stored),   shape[1], values ? *values : absent,
                       mask ? *mask : absent, shape[0], scale ? *scale : absent};
}

/* Packing into None only sizes the weight, and gives (bytes, rows, columns, form, blocks). */
static PyObject *result_of_packing(const python_call *call, const thin_packed *made) {
  if (call->failed || made->data) return kernel_of(call);
  return Py_BuildValue("LLLLL", (long long)made->bytes, (long long)made->rows, (long long)made->columns,
                       (long long)made->form, (long long)made->blocks);
}

OPERATION(pack) {
  thin_packed packed = take_packed(call);
  const thin_tensor *weight = take_tensor(call, "weight");
  RUN(thin_pack, weight, &packed);
  return result_of_packing(call, &packed);
}

OPERATION(quantize) {
  const thin_tensor *weight = take_tensor(call, "weight"), *values = take_tensor(call, "values"),
                    *scale = take_tensor(call, "scale");
  RUN(thin_quantize, weight, values, scale);
  return kernel_of(call);
}

OPERATION(pack_quantized) {
  thin_packed packed = take_packed(call);
  const thin_tensor *values = take_tensor(call, "weight"), *scale = take_tensor(call, "scale");
  RUN(thin_pack_quantized, values, scale, &packed);
  return result_of_packing(call, &packed);
}

OPERATION(unpack) {
  const thin_packed packed = take_packed(call);
  const thin_tensor *dense = take_tensor(call, "dense");
  RUN(thin_unpack, &packed, dense);
  return kernel_of(call);
}

OPERATION(import_stored) {
  thin_packed packed = take_packed(call);
  const thin_stored stored = take_stored(call);
  RUN(thin_import, &stored, &packed);
  return result_of_packing(call, &packed);
}

OPERATION(export_stored) {
  const thin_packed packed = take_packed(call);
  const thin_stored stored = take_stored(call);
  RUN(thin_export, &packed, &stored);
  return kernel_of(call);
}

OPERATION(linear) {
  const thin_tensor *x = take_rows(call, "x");
  const thin_packed packed = take_packed(call);
  const thin_tensor *y = take_rows(call, "y");
  thin_linear_options options = {sizeof options, .bias = take_tensor(call, "bias")};
  options.activation = (thin_activation)take_integer(call);
  options.x_scale = take_tensor(call, "x_scale");
  RUN(thin_linear, x, &packed, y, &options);
  return kernel_of(call);
}

/* Each part is a weight and its bias. */
OPERATION(fused_linear) {
  const thin_tensor *x = take_rows(call, "x"), *y = take_rows(call, "y");
  thin_linear_options options = {sizeof options, .activation = (thin_activation)take_integer(call)};
  options.x_scale = take_tensor(call, "x_scale");
  const bool is_gated = take_integer(call);
  thin_packed weights[THIN_MAX_PARTS];
  thin_linear_part parts[THIN_MAX_PARTS] = {0};
  size_t count = 0;
  for (; count < THIN_MAX_PARTS && call->next < call->end; count++) {
    weights[count] = take_packed(call);
    parts[count] = (thin_linear_part){&weights[count], take_tensor(call, "bias")};
  }
  if (is_gated) {
    RUN(thin_gated_linear, x, &parts[0], &parts[1], y, &options);
  } else {
    RUN(thin_joined_linear, x, parts, count, y, &options);
  }
  return kernel_of(call);
}

OPERATION(grouped_linear) {
  const thin_tensor *x = take_tensor(call, "x");
  const thin_packed packed = take_packed(call);
  const thin_tensor *offsets = take_tensor(call, "offsets"), *y = take_tensor(call, "y");
  thin_grouped_options options = {sizeof options, .bias = take_tensor(call, "bias")};
  options.activation = (thin_activation)take_integer(call);
  options.is_gated = (int32_t)take_integer(call);
  options.x_scale = take_tensor(call, "x_scale");
  RUN(thin_grouped_linear, x, &packed, offsets, y, &options);
  return kernel_of(call);
}

OPERATION(sparse_input_linear) {
  const thin_tensor *x = take_rows(call, "x"), *weight = take_tensor(call, "weight"),
                    *y = take_rows(call, "y");
  thin_sparse_input_options options = {sizeof options, .bias = take_tensor(call, "bias")};
  options.importance = take_tensor(call, "importance");
  options.gate = take_none(call) ? NULL : take_rows(call, "gate");
  options.weight_scale = take_tensor(call, "weight_scale");
  options.input_activation = (thin_activation)take_integer(call);
  options.fast_accumulation = take_integer(call) != 0;
  RUN(thin_sparse_input_linear, x, weight, y, &options);
  return kernel_of(call);
}

OPERATION(prune_and_pack) {
  const thin_tensor *matrix = take_tensor(call, "matrix");
  thin_training_options options = {sizeof options, .dtype = (thin_dtype)take_integer(call)};
  thin_packed packed = take_packed(call), transposed = take_none(call) ? (thin_packed){0} : take_packed(call);
  options.is_by_rows = call->next < call->end && take_integer(call);
  RUN(thin_prune_and_pack, matrix, &packed, transposed.size ? &transposed : NULL, &options);
  return kernel_of(call);
}

OPERATION(decay_pruned) {
  const thin_tensor *matrix = take_tensor(call, "matrix");
  const thin_training_options options = {sizeof options, .dtype = (thin_dtype)take_integer(call)};
  const float strength = (float)take_double(call);
  const thin_tensor *gradient = take_tensor(call, "gradient");
  RUN(thin_decay_pruned, matrix, strength, gradient, &options);
  return kernel_of(call);
}

/* (side, type). Gives the bytes that a 2:4 square takes, and the device's form. It needs no tensor, since
 * none can be made while PyTorch traces. */
OPERATION(size_square) {
  int64_t side = take_integer(call);
  const thin_tensor unread = thin_matrix(&side, (thin_dtype)take_integer(call), side, side);
  thin_packed packed = {.size = sizeof packed, .pattern = THIN_2_4};
  if (!check_status(call, thin_pack(call->on->context, &unread, &packed, NULL))) return NULL;
  return Py_BuildValue("LL", (long long)packed.bytes, (long long)packed.form);
}

PyMethodDef weight_methods[] = {METHOD(pack),           METHOD(quantize),
                                METHOD(pack_quantized), METHOD(unpack),
                                METHOD(import_stored),  METHOD(export_stored),
                                METHOD(linear),         METHOD(fused_linear),
                                METHOD(grouped_linear), METHOD(sparse_input_linear),
                                METHOD(prune_and_pack), METHOD(decay_pruned),
                                METHOD(size_square),    {0}};
