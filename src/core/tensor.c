#include "core/tensor.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/dtype.h"
#include "core/status.h"

/* More elements than any memory holds, yet few enough that byte offsets cannot overflow. */
#define MAX_REACH (INT64_C(1) << 56)

bool tensor_is_empty(const thin_tensor *tensor) {
  for (int axis = 0; axis < tensor->rank; axis++) {
    if (tensor->shape[axis] == 0) return true;
  }
  return false;
}

static thin_status refuse_dtype(const char *name, thin_dtype dtype, unsigned dtypes) {
  char wanted[96] = "";
  size_t length = 0;
  for (int each = 1; dtype_bytes((thin_dtype)each) != 0; each++) {
    if (!(dtypes & DTYPE_BIT(each))) continue;
    length += (size_t)snprintf(wanted + length, sizeof wanted - length, "%s%s", length ? " or " : "",
                               dtype_name((thin_dtype)each));
  }
  return FAIL(THIN_INVALID, "%s is %s; expected %s", name, dtype_name(dtype), wanted);
}

static thin_status check_axis(const thin_tensor *tensor, const char *name, int axis) {
  int64_t size = tensor->shape[axis], stride = tensor->strides[axis];
  if (size < 0) return FAIL(THIN_INVALID, "%s has a size of %" PRId64, name, size);
  if (size > THIN_MAX_SIZE) {
    return FAIL(THIN_UNSUPPORTED, "%s has a size of %" PRId64 "; the limit is 2^30", name, size);
  }
  int64_t reach;
  if (__builtin_mul_overflow(larger(size - 1, 1), stride, &reach) || reach > MAX_REACH ||
      reach < -MAX_REACH) {
    return FAIL(THIN_INVALID, "%s has a stride of %" PRId64 ", which reaches past any memory", name, stride);
  }
  return THIN_OK;
}

thin_status check_tensor(const thin_tensor *tensor, const char *name, int rank, unsigned dtypes) {
  if (!tensor) return FAIL(THIN_INVALID, "%s is null", name);
  int bytes = dtype_bytes(tensor->dtype);
  if (bytes == 0 || !(dtypes & DTYPE_BIT(tensor->dtype))) return refuse_dtype(name, tensor->dtype, dtypes);
  if (tensor->rank != rank)
    return FAIL(THIN_INVALID, "%s has rank %d; expected %d", name, tensor->rank, rank);
  for (int axis = 0; axis < rank; axis++) TRY(check_axis(tensor, name, axis));
  if (tensor_is_empty(tensor)) return THIN_OK;
  if (!tensor->data) return FAIL(THIN_INVALID, "%s has no data", name);
  if (!is_aligned(tensor->data, (size_t)bytes)) {
    return FAIL(THIN_INVALID, "%s is not aligned to its %d-byte elements", name, bytes);
  }
  return THIN_OK;
}

thin_status check_vector(const thin_tensor *tensor, const char *name, thin_dtype dtype, int64_t length) {
  TRY(check_tensor(tensor, name, 1, DTYPE_BIT(dtype)));
  if (tensor->shape[0] == length) return THIN_OK;
  return FAIL(THIN_INVALID, "%s is [%" PRId64 "]; expected [%" PRId64 "]", name, tensor->shape[0], length);
}

thin_status check_matrix(const thin_tensor *tensor, const char *name, thin_dtype dtype, int64_t rows,
                         int64_t columns) {
  TRY(check_tensor(tensor, name, 2, DTYPE_BIT(dtype)));
  if (tensor->shape[0] == rows && tensor->shape[1] == columns) return THIN_OK;
  return FAIL(THIN_INVALID, "%s is [%" PRId64 ", %" PRId64 "]; expected [%" PRId64 ", %" PRId64 "]", name,
              tensor->shape[0], tensor->shape[1], rows, columns);
}

thin_status check_writable(const thin_tensor *output, const char *name) {
  if (tensor_is_empty(output)) return THIN_OK;
  /* Each axis must step over everything that the axes with smaller strides reach. */
  for (int axis = 0; axis < output->rank; axis++) {
    int64_t stride = llabs(output->strides[axis]), reach = 0;
    for (int other = 0; other < output->rank; other++) {
      int64_t step = llabs(output->strides[other]);
      if (other != axis && step <= stride) reach += (output->shape[other] - 1) * step;
    }
    if (output->shape[axis] > 1 && stride <= reach) {
      return FAIL(THIN_INVALID, "%s overlaps itself: axis %d has a stride of %" PRId64, name, axis,
                  output->strides[axis]);
    }
  }
  return THIN_OK;
}

typedef struct {
  uintptr_t begin, end;
} address_range;

/* With a `pitch` in bytes, it leaves out the axes that step by a multiple of that. */
static address_range range_of(const thin_tensor *tensor, int64_t pitch) {
  int64_t bytes = dtype_bytes(tensor->dtype), below = 0, above = bytes;
  for (int axis = 0; axis < tensor->rank; axis++) {
    int64_t step = tensor->strides[axis] * bytes, reach = (tensor->shape[axis] - 1) * step;
    if (pitch && step % pitch == 0) continue;
    below += larger(-reach, 0);
    above += larger(reach, 0);
  }
  return (address_range){(uintptr_t)tensor->data - (uintptr_t)below,
                         (uintptr_t)tensor->data + (uintptr_t)above};
}

/* Slices of one buffer, such as q, k and v, interleave without touching: within the stride of some axis of
 * `first`, each keeps to a part of its own. */
static bool are_side_by_side(const thin_tensor *first, const thin_tensor *second) {
  for (int axis = 0; axis < first->rank; axis++) {
    int64_t pitch = llabs(first->strides[axis]) * dtype_bytes(first->dtype);
    if (pitch == 0) continue;
    address_range a = range_of(first, pitch), b = range_of(second, pitch);
    uintptr_t gap = (uintptr_t)(((int64_t)(b.begin - a.begin) % pitch + pitch) % pitch);
    if (gap >= a.end - a.begin && gap + (b.end - b.begin) <= (uintptr_t)pitch) return true;
  }
  return false;
}

thin_status check_apart(const thin_tensor *output, const char *output_name, const thin_tensor *other,
                        const char *other_name) {
  if (tensor_is_empty(output) || tensor_is_empty(other)) return THIN_OK;
  address_range a = range_of(output, 0), b = range_of(other, 0);
  if (a.end <= b.begin || b.end <= a.begin) return THIN_OK;
  if (are_side_by_side(output, other) || are_side_by_side(other, output)) return THIN_OK;
  return FAIL(THIN_INVALID, "%s overlaps %s", output_name, other_name);
}

thin_status check_activation(thin_activation activation) {
  if ((unsigned)activation <= THIN_SQUARED_RELU) return THIN_OK;
  return FAIL(THIN_INVALID, "%d is not an activation", (int)activation);
}

bool tensors_are_the_same(const thin_tensor *a, const thin_tensor *b) {
  if (a->data != b->data || a->dtype != b->dtype || a->rank != b->rank) return false;
  for (int axis = 0; axis < a->rank; axis++) {
    if (a->shape[axis] != b->shape[axis]) return false;
    if (a->shape[axis] > 1 && a->strides[axis] != b->strides[axis]) return false;
  }
  return true;
}

thin_tensor rows_of(const thin_tensor *tensor, int64_t first, int64_t count) {
  thin_tensor part = *tensor;
  if (part.data) part.data = (char *)part.data + first * part.strides[0] * dtype_bytes(part.dtype);
  part.shape[0] = count;
  return part;
}

bool rows_are_aligned(const thin_tensor *matrix, int bytes) {
  if (!is_aligned(matrix->data, (size_t)bytes) || (matrix->shape[1] > 1 && matrix->strides[1] != 1))
    return false;
  int64_t pitch = matrix->strides[0];
  return matrix->shape[0] <= 1 ||
         (pitch >= matrix->shape[1] && pitch * dtype_bytes(matrix->dtype) % bytes == 0);
}
