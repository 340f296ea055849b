/* Launch code that this family's GPU kernels share. */
#pragma once

#include "core/status.h"
#include "core/tensor.h"
#include "cuda/launch.h"
#include "gather/gather.h"
#include "gather/gpu_params.h"

extern int gather_knob[8];

/* The names of a kernel's instances, by number type. */
typedef const char *typed_entries[THIN_BF16 + 1];
#define ENTRIES(stem) \
  { [THIN_F32] = stem "_f32", [THIN_F16] = stem "_f16", [THIN_BF16] = stem "_bf16" }

static inline matrix_params matrix_of(const thin_tensor *matrix) {
  return (matrix_params){matrix->data, matrix->strides[0], matrix->strides[1]};
}

static inline vector_params vector_of(const thin_tensor *vector) {
  return (vector_params){vector->data, vector->strides[0]};
}

static inline list_params list_of(const neuron_list *list, int64_t neurons) {
  return (list_params){vector_of(&list->indices),
                       list->count.data,
                       (int)list->length,
                       (int)neurons,
                       list->indices.dtype == THIN_I64,
                       list->count.dtype == THIN_I64};
}

static inline bool is_in_whole_pieces(const thin_tensor *matrix) {
  if (!matrix->rank || tensor_is_empty(matrix)) return true;
  int bytes = dtype_bytes(matrix->dtype);
  return rows_are_aligned(matrix, PIECE_BYTES) && matrix->shape[1] * bytes % PIECE_BYTES == 0 &&
         matrix->strides[0] * bytes <= UINT32_MAX;
}

static inline const char *refuses_unless_in_whole_pieces(const gather_problem *p) {
  if (is_in_whole_pieces(&p->project.x) && is_in_whole_pieces(&p->project.weight) &&
      is_in_whole_pieces(&p->project.up) && is_in_whole_pieces(&p->combine.weight)) {
    return NULL;
  }
  return "it needs contiguous rows that start on, and are a multiple of, 16 bytes, under 4 GiB apart";
}

/* Microseconds to read every listed row once. */
static inline double memory_cost(const kernel_job *job) {
  const gather_problem *p = job->problem;
  double matrices = p->projects + (p->project.up.rank != 0) + p->combines;
  double bytes = matrices * (double)p->list.length * (double)p->hidden * dtype_bytes(p->dtype);
  return bytes / job->context->cuda->bytes_per_us;
}
