/* What a context holds. */
#pragma once

#include "core/common.h"
#include "core/status.h"

/* The instructions that a kernel needs. */
typedef enum {
  TARGET_PLAIN,
  TARGET_AVX2,
  TARGET_AVX512,
  TARGET_SM80,
  TARGET_SM90,
} kernel_target;

struct kernel;
struct kernel_job;

struct thin_context {
  unsigned targets; /* a bit for each kernel_target that the device runs */
  char description[192];
  thin_parallel_for parallel_for; /* CPU only, like the next two */
  void *pool;
  struct thread_pool *own_pool;
  struct cuda_device *cuda; /* null on the CPU */

  /* Calls a kernel's `launch` with the device ready. Null if the device needs no such step. */
  thin_status (*launch)(const struct kernel *row, const struct kernel_job *job);
};

static inline bool context_runs(const thin_context *context, kernel_target target) {
  return context->targets >> target & 1;
}

static inline thin_status check_context(const thin_context *context) {
  return context ? THIN_OK : FAIL(THIN_INVALID, "context is null");
}
