/* Launch code that the GPU linear kernels share. */
#pragma once

#include <math.h>

#include "core/dtype.h"
#include "core/status.h"
#include "cuda/launch.h"
#include "two_four/gpu_params.h"
#include "two_four/two_four.h"

static inline size_t gpu_linear_workspace(const kernel_job *job) {
  return cuda_aligned_copy_bytes(&((const linear_problem *)job->problem)->x);
}

/* Copies x into the workspace if kernels cannot read it where it is. `x` is the one to read. */
static inline thin_status gpu_linear_prepare(const kernel_job *job, linear_params *params, thin_tensor *x) {
  const linear_problem *p = job->problem;
  TRY(cuda_align_rows(job, &p->x, x));
  *params = (linear_params){.weight = p->weight,
                            .x = x->data,
                            .y = p->y.data,
                            .bias = p->bias.data,
                            .x_token_stride = p->tokens > 1 ? x->strides[0] : 0,
                            .y_token_stride = p->y.strides[0],
                            .y_row_stride = p->y.strides[1],
                            .bias_stride = p->bias.strides[0],
                            .tokens = (int)p->tokens,
                            .rows = (int)p->rows,
                            .x_columns = (int)x->shape[1],
                            .slab_rows = (int)divide_up(p->rows, SLAB_ROWS),
                            .steps = (int)slabs_along(p->columns),
                            .activation = p->activation,
                            .y_is_aligned = cuda_can_map(&p->y)};
  return THIN_OK;
}

/* Microseconds to move every operand through device memory once. */
static inline double gpu_linear_memory_cost(const kernel_job *job) {
  const linear_problem *p = job->problem;
  double weight = (double)(divide_up(p->rows, SLAB_ROWS) * slabs_along(p->columns)) * SLAB_BYTES;
  return (weight + 2.0 * (double)p->tokens * (double)(p->rows + p->columns)) /
         (0.88 * job->context->cuda->bytes_per_us);
}

/* The time of work that has several bounds. It is a little above the longest, since they never overlap fully.
 */
static inline double longest_of(const double *times, size_t count) {
  double total = 0;
  for (size_t at = 0; at < count; at++) {
    double square = times[at] * times[at];
    total += square * square * square * square;
  }
  return sqrt(sqrt(sqrt(total)));
}
