#include "tensors.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "draws.h"
#include "reference/device_memory.h"

enum { GUARD_ELEMENTS = 256 };

/* These two set the strides and the start, and give the number of elements in the whole buffer. */
static int64_t arrange(test_tensor *made, arrangement layout) {
  const int rank = made->view.rank;
  const int64_t *shape = made->view.shape;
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
  made->start = guard + start;
  for (int axis = rank - 1; axis >= 0; axis--) {
    made->view.strides[axis] = axis == rank - 1 ? column_stride : row_stride;
    if (axis >= rank - 2) continue;
    made->view.strides[axis] = extent;
    extent *= shape[axis];
  }
  return extent + 2 * guard;
}

static int64_t arrange_by_drawing(test_tensor *made) {
  const thin_tensor *view = &made->view;
  const int64_t guard = one_in(3) ? 0 : GUARD_ELEMENTS;
  int64_t end = made->start = guard + draw_strides(&made->view);
  char axes[160] = "";
  for (int axis = 0; axis < view->rank; axis++) {
    const int64_t reach = made->count ? (view->shape[axis] - 1) * view->strides[axis] : 0;
    made->start -= smaller(reach, 0);
    end += llabs(reach);
    sprintf(axes + strlen(axes), ", %" PRId64 " by %" PRId64, view->shape[axis], view->strides[axis]);
  }
  add_to_case("%s at element %" PRId64 "%s", dtype_name(view->dtype), made->start, axes);
  return end + 1 + guard;
}

static void allocate(test_tensor *made, int64_t elements) {
  const int64_t element_bytes = dtype_bytes(made->view.dtype);
  made->bytes = (size_t)(elements * element_bytes);
  made->host = memset(host_memory(made->bytes), 0xFF, made->bytes);
  made->device = device_memory(made->bytes);
  made->view.data = made->device ? made->device + made->start * element_bytes : NULL;
  upload(made);
}

test_tensor make_tensor(thin_dtype dtype, int rank, const int64_t *shape, arrangement layout) {
  test_tensor made = {.view = {.dtype = dtype, .rank = rank}, .count = 1};
  for (int axis = 0; axis < rank; axis++) made.count *= made.view.shape[axis] = shape[axis];
  allocate(&made, is_drawing() || layout == DRAWN ? arrange_by_drawing(&made) : arrange(&made, layout));
  return made;
}

test_tensor make_matrix(thin_dtype dtype, int64_t rows, int64_t columns, arrangement layout) {
  return make_tensor(dtype, 2, (int64_t[]){rows, columns}, layout);
}

test_tensor make_vector(thin_dtype dtype, int64_t length, arrangement layout) {
  return make_tensor(dtype, 1, &length, layout);
}

test_tensor make_bytes(size_t count, int64_t offset) {
  test_tensor made = {thin_vector(NULL, THIN_U8, (int64_t)count), (int64_t)count,
                      .start = GUARD_ELEMENTS + offset};
  allocate(&made, made.start + made.count + GUARD_ELEMENTS);
  return made;
}

void *descriptor_memory(size_t bytes) {
  if (bytes == 0) return NULL;
  const size_t offset = is_drawing() ? 16 * (size_t)random_below(&seed, 16) : 0;
  char *memory = device_memory(offset + bytes);
  CHECK_OK(device_fill(context, memory, 0xFF, offset + bytes));
  return memory + offset;
}

void draw_broadcast(test_tensor *tensor, int axes) {
  if (!draw_oddity() || !one_in(2)) return;
  const int axis = (int)random_below(&seed, axes);
  tensor->view.strides[axis] = 0;
  add_to_case("the tensor at element %" PRId64 " has a stride of 0 on axis %d", tensor->start, axis);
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

thin_tensor mirror_of(const test_tensor *tensor) {
  thin_tensor mirror = tensor->view;
  if (mirror.rank) mirror.data = tensor->host + tensor->start * dtype_bytes(mirror.dtype);
  return mirror;
}

char *copy_of_mirror(const test_tensor *tensor) {
  return memcpy(host_memory(tensor->bytes), tensor->host, tensor->bytes);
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
  blanked.host = copy_of_mirror(tensor);
  for (int64_t at = 0; at < tensor->count; at++)
    memset(element_at(&blanked, at), 0xFF, (size_t)dtype_bytes(tensor->view.dtype));
  check_all_poison(blanked.host, tensor->bytes);
}

void check_untouched(const test_tensor *tensor) {
  CHECK_OK(device_copy(context, tensor->host, tensor->device, tensor->bytes));
  check_all_poison(tensor->host, tensor->bytes);
}

thin_call call_with_workspace(size_t bytes) {
  return (thin_call){.size = sizeof(thin_call), .workspace = device_memory(bytes), .workspace_bytes = bytes};
}

float rounded_to(thin_dtype dtype, float value) {
  float storage;
  store_float(&storage, dtype, 0, value);
  return load_float(&storage, dtype, 0);
}

/* Most of the tests' time goes here, in memory that they own. */
__attribute__((no_sanitize("address", "undefined"))) double exact_dot(const double *a, int64_t a_step,
                                                                      const double *b, int64_t b_step,
                                                                      int64_t count, double *magnitude) {
  double sum = 0, size = 0;
  for (; count > 0; count--, a += a_step, b += b_step) sum += *a * *b, size += fabs(*a * *b);
  *magnitude = size;
  return sum;
}
