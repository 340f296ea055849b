/* The checked arguments of sorting and combining, as every device's kernels take them. */
#pragma once

#include "core/dtype.h"
#include "core/view.h"

/* A choice is one of a token's k experts. They are numbered token by token. */
typedef struct {
  thin_tensor x, x_scale, ids;
  thin_sorted_tokens to;
  int choices, k, experts;
  int element_bytes;
  bool is_aligned; /* GPU: x and the sorted rows are whole, aligned 16-byte pieces */
} sort_problem;

typedef struct {
  thin_tensor rows, places, weights, y;
  bool is_aligned; /* GPU: likewise for the rows and y, which are 16-bit */
} combine_problem;

/* Choices are sorted into bins: one for each expert, and a last one for ids that name none. */
HOST_DEVICE int bin_of_id(const sort_problem *p, int64_t id) {
  return id >= 0 && id < p->experts ? (int)id : p->experts;
}

HOST_DEVICE int64_t choice_offset(const sort_problem *p, const thin_tensor *matrix, int choice) {
  const bool is_flat = matrix->strides[0] == p->k * matrix->strides[1];
  return is_flat ? choice * matrix->strides[1] : matrix_offset(matrix, choice / p->k, choice % p->k);
}
