/* Finding elements of a tensor view, and turning one, on any device. */
#pragma once

#include "core/common.h"
#include "thinmat.h"

HOST_DEVICE int64_t matrix_offset(const thin_tensor *matrix, int64_t row, int64_t column) {
  return row * matrix->strides[0] + column * matrix->strides[1];
}

/* The same view with its last two axes swapped. */
HOST_DEVICE thin_tensor transposed(thin_tensor view) {
  const int last = view.rank - 1;
  thin_tensor turned = view;
  turned.shape[last - 1] = view.shape[last];
  turned.shape[last] = view.shape[last - 1];
  turned.strides[last - 1] = view.strides[last];
  turned.strides[last] = view.strides[last - 1];
  return turned;
}
