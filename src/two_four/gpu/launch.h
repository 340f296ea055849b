/* Launch code that the GPU linear kernels share. */
#pragma once

#include <math.h>

#include "core/dtype.h"
#include "core/status.h"
#include "cuda/host/launch.h"
#include "two_four/gpu/params.h"
#include "two_four/two_four.h"

/* The suffixes of a kernel's two instances, and the types that select them, for each form of slab. */
#define W16_ENTRIES ENTRIES_16_BIT
#define W8_ENTRIES(stem) \
  { stem "_w8_f16", stem "_w8_bf16" }
#define W8A8_ENTRIES(stem) \
  { stem "_w8a8_int8", stem "_w8a8_e4m3" }
enum { W16_DTYPES = DTYPES_16_BIT, W8_DTYPES = DTYPES_16_BIT, W8A8_DTYPES = DTYPES_8_BIT };

static inline const char *gpu_linear_entry(const char *const entries[2], const linear_problem *p) {
  return p->quantizes_x ? entries[p->value_dtype == THIN_F8_E4M3] : entry_for(entries, p->dtype);
}

size_t gpu_linear_workspace(const kernel_job *job);

/* Rounds or copies x into the workspace if kernels cannot read it as it is. `x` is the one to read, as a
 * 16-bit matrix. */
thin_status gpu_linear_prepare(const kernel_job *job, linear_params *params, thin_tensor *x);

static inline int64_t gpu_linear_steps(const linear_problem *p) { return steps_along(p->form, p->columns); }

/* Microseconds to move every operand through device memory once. */
static inline double gpu_linear_memory_cost(const kernel_job *job) {
  const linear_problem *p = job->problem;
  double weight = (double)units_bytes(p->form, p->rows, p->columns, 0);
  return (weight + (double)p->tokens * (double)(2 * p->rows + (p->quantizes_x ? 1 : 2) * p->columns)) /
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
