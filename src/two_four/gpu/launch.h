/* Launch code that the GPU linear kernels share. */
#pragma once

#include <math.h>

#include "core/dtype.h"
#include "core/status.h"
#include "cuda/host/launch.h"
#include "two_four/gpu/params.h"
#include "two_four/two_four.h"

/* The types that select a kernel, for each form of slab. */
enum {
  W16_DTYPES = DTYPES_16_BIT,
  W8_DTYPES = DTYPES_16_BIT,
  W8A8_DTYPES = DTYPES_8_BIT,
  W4_DTYPES = DTYPES_16_BIT
};

/* The instance of a kernel that serves the problem's number format (formats.cuh). */
static inline entry_name gpu_linear_entry(const char *stem, const linear_problem *p) {
  if (p->quantizes_x) return name_entry(p->value_dtype, "%s_w8a8", stem);
  if (p->form == FORM_W4_SLABS) return name_entry(p->dtype, "%s_w4", stem);
  return name_entry(p->dtype, "%s%s", stem, p->form == FORM_W8_SLABS ? "_w8" : "");
}

/* Why a kernel cannot serve the job, unless its tile `can_gate`. */
static inline const char *gpu_linear_refusal(const kernel_job *job, bool can_gate) {
  const linear_problem *p = job->problem;
  return p->is_gated && !can_gate ? "its tile cannot hold gate and up together" : NULL;
}

size_t gpu_linear_workspace(const kernel_job *job);

/* Rounds or copies x into the workspace if kernels cannot read it as it is. `x` is the one to read, as a
 * 16-bit matrix. */
thin_status gpu_linear_prepare(const kernel_job *job, linear_params *params, thin_tensor *x);

static inline int64_t gpu_linear_steps(const linear_problem *p) { return steps_along(p->form, p->columns); }

/* Microseconds to move every operand through device memory once. */
double gpu_linear_memory_cost(const kernel_job *job);

/* Microseconds for the busiest SM to draw its `bytes` of weights, which `readers` blocks share. An SM gets
 * about half the rate once the blocks, which are `waves` times the SMs, leave few of its neighbours idle. */
double gpu_linear_crowding_cost(double waves, double bytes, int64_t readers);

/* The time of work that has several bounds. It is above the longest, since they never overlap fully.
 */
static inline double longest_of(const double *times, size_t count) {
  double total = 0;
  for (size_t at = 0; at < count; at++) {
    double square = times[at] * times[at];
    total += square * square;
  }
  return sqrt(sqrt(total));
}
