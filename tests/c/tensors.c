#include "tensors.h"

#include <stdlib.h>

#include "support/device_memory.h"

enum { GUARD_ELEMENTS = 256 };

test_tensor make_tensor(thin_dtype dtype, int rank, const int64_t *shape, arrangement layout) {
  int64_t rows = rank > 1 ? shape[rank - 2] : 1, columns = shape[rank - 1];
  int64_t row_stride = columns, column_stride = 1, start = 0;
  switch (layout) {
    case SLICED: row_stride = round_up(columns, 16) + 16; break;
    case ODD: row_stride = (columns + 1) | 1, start = 1; break;
    case TRANSPOSED: row_stride = 1, column_stride = rows; break;
    case BACKWARDS: row_stride = -2 * columns, column_stride = -2, start = 2 * rows * columns; break;
    default: break;
  }
  int64_t extent = larger(rows * llabs(row_stride), columns * llabs(column_stride)) * (rows && columns);
  int64_t guard = layout == TIGHT ? 0 : GUARD_ELEMENTS;
  test_tensor made = {.view = {.dtype = dtype, .rank = rank}, .count = 1, .start = guard + start};
  for (int axis = rank - 1; axis >= 0; axis--) {
    made.view.shape[axis] = shape[axis];
    made.count *= shape[axis];
    made.view.strides[axis] = axis == rank - 1 ? column_stride : row_stride;
    if (axis >= rank - 2) continue;
    made.view.strides[axis] = extent;
    extent *= shape[axis];
  }
  made.bytes = (size_t)((extent + 2 * guard) * dtype_bytes(dtype));
  made.host = memset(host_memory(made.bytes), 0xFF, made.bytes);
  made.device = device_memory(made.bytes);
  made.view.data = made.device ? made.device + made.start * dtype_bytes(dtype) : NULL;
  upload(&made);
  return made;
}

test_tensor make_matrix(thin_dtype dtype, int64_t rows, int64_t columns, arrangement layout) {
  return make_tensor(dtype, 2, (int64_t[]){rows, columns}, layout);
}

test_tensor make_vector(thin_dtype dtype, int64_t length, arrangement layout) {
  return make_tensor(dtype, 1, &length, layout);
}

void *element_at(const test_tensor *tensor, int64_t index) {
  int64_t at = tensor->start;
  for (int axis = tensor->view.rank - 1; axis > 0; axis--) {
    at += index % tensor->view.shape[axis] * tensor->view.strides[axis];
    index /= tensor->view.shape[axis];
  }
  return tensor->host + (at + index * tensor->view.strides[0]) * dtype_bytes(tensor->view.dtype);
}

float get(const test_tensor *tensor, int64_t index) {
  return load_float(element_at(tensor, index), tensor->view.dtype, 0);
}

void set(const test_tensor *tensor, int64_t index, float value) {
  store_float(element_at(tensor, index), tensor->view.dtype, 0, value);
}

double *as_doubles(const test_tensor *tensor) {
  double *values = host_memory((size_t)tensor->count * sizeof *values);
  for (int64_t at = 0; at < tensor->count; at++) values[at] = get(tensor, at);
  return values;
}

void upload(const test_tensor *tensor) {
  CHECK_OK(device_copy(context, tensor->device, tensor->host, tensor->bytes));
}

void fill_normal(const test_tensor *tensor, float scale) {
  for (int64_t at = 0; at < tensor->count; at++) set(tensor, at, scale * random_normal(&seed));
  upload(tensor);
}

static void check_all_poison(const char *bytes, size_t count) {
  for (size_t at = 0; at < count; at++) {
    if (bytes[at] != (char)0xFF)
      FAIL_TEST("byte %zu of a %zu-byte buffer was written, and is no element's", at, count);
  }
}

void download(const test_tensor *tensor) {
  CHECK_OK(device_copy(context, tensor->host, tensor->device, tensor->bytes));
  test_tensor blanked = *tensor;
  blanked.host = memcpy(host_memory(tensor->bytes), tensor->host, tensor->bytes);
  for (int64_t at = 0; at < tensor->count; at++)
    memset(element_at(&blanked, at), 0xFF, (size_t)dtype_bytes(tensor->view.dtype));
  check_all_poison(blanked.host, tensor->bytes);
}

void check_untouched(const test_tensor *tensor) {
  CHECK_OK(device_copy(context, tensor->host, tensor->device, tensor->bytes));
  check_all_poison(tensor->host, tensor->bytes);
}

thin_call call_for_plan(const thin_plan *plan, test_tensor *workspace) {
  *workspace = make_vector(THIN_U8, (int64_t)plan->workspace_bytes, ODD);
  return (thin_call){
      .size = sizeof(thin_call), .workspace = workspace->view.data, .workspace_bytes = plan->workspace_bytes};
}

thin_dtype tested_dtype(int index) {
  static const thin_dtype dtypes[] = {THIN_F16, THIN_BF16, THIN_F32};
  return index < (on_gpu() ? 2 : 3) ? dtypes[index] : 0;
}
