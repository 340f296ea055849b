#include "core/kernel.h"

#include <string.h>

#include "core/dtype.h"
#include "core/status.h"

static thin_status launch_nothing(const kernel_job *job) {
  (void)job;
  return THIN_OK;
}

static const kernel no_kernel = {.name = "none", .launch = launch_nothing};

#define FOR_EACH_KERNEL(row, op, context)                         \
  for (const kernel *const *list_ = (op)->files; *list_; list_++) \
    for (const kernel *(row) = *list_; (row)->name; (row)++)      \
      if (context_runs(context, (row)->target))

const kernel *kernel_at(const kernel_table *op, const thin_context *context, size_t index) {
  FOR_EACH_KERNEL(row, op, context) {
    if (index-- == 0) return row;
  }
  return NULL;
}

static const char *refusal(const kernel *row, thin_dtype dtype, kernel_job *job) {
  if (!(row->dtypes & DTYPE_BIT(dtype))) return "it does not take this number type";
  job->config = row->config;
  return row->refuses && job->problem ? row->refuses(job) : NULL;
}

static thin_status find_forced(const kernel_table *op, const char *name, thin_dtype dtype, kernel_job *job,
                               const kernel **chosen) {
  FOR_EACH_KERNEL(row, op, job->context) {
    if (strcmp(row->name, name) != 0) continue;
    const char *reason = refusal(row, dtype, job);
    if (reason) return FAIL(THIN_UNSUPPORTED, "kernel %s cannot serve this call: %s", name, reason);
    *chosen = row;
    return THIN_OK;
  }
  return FAIL(THIN_UNSUPPORTED, "%s has no kernel '%s' for %s", op->name, name, job->context->description);
}

static thin_status find_cheapest(const kernel_table *op, thin_dtype dtype, kernel_job *job,
                                 const kernel **chosen) {
  double lowest = 0;
  const char *reason = NULL; /* of the last kernel for this type, since the most general ones come last */
  *chosen = NULL;
  FOR_EACH_KERNEL(row, op, job->context) {
    if (!(row->dtypes & DTYPE_BIT(dtype)) || (reason = refusal(row, dtype, job))) continue;
    double cost = row->cost && job->problem ? row->cost(job) : 0;
    if (!*chosen || cost < lowest) {
      *chosen = row;
      lowest = cost;
    }
  }
  if (*chosen) return THIN_OK;
  if (reason) return FAIL(THIN_UNSUPPORTED, "no %s kernel can serve this call: %s", op->name, reason);
  return FAIL(THIN_UNSUPPORTED, "%s has no %s kernel for %s", op->name, dtype_name(dtype),
              job->context->description);
}

static thin_status report_plan(thin_plan *plan, const char *name, size_t workspace_bytes) {
  thin_plan filled;
  TRY(READ_STRUCT(&filled, plan));
  filled.kernel = name;
  filled.workspace_bytes = workspace_bytes;
  WRITE_STRUCT(plan, &filled);
  return THIN_OK;
}

thin_status dispatch(const kernel_table *op, const thin_context *context, thin_dtype dtype,
                     const void *problem, const thin_call *call) {
  thin_call how;
  TRY(READ_STRUCT(&how, call));
  kernel_job job = {.context = context, .problem = problem};
  const kernel *row;
  TRY(how.kernel ? find_forced(op, how.kernel, dtype, &job, &row) : find_cheapest(op, dtype, &job, &row));
  if (!problem) row = &no_kernel;
  job.config = row->config;

  size_t bytes = row->workspace ? row->workspace(&job) : 0;
  const bool is_needed = bytes > 0;
  if (!is_needed && row->helpful_workspace) bytes = row->helpful_workspace(&job);
  if (bytes > 0) bytes += WORKSPACE_ALIGNMENT - 1;
  if (how.plan) return report_plan(how.plan, row->name, bytes);
  const size_t given = how.workspace ? how.workspace_bytes : 0;
  if (is_needed && given < bytes) {
    return FAIL(THIN_INVALID, "%s needs a workspace of %zu bytes, and got %zu", op->name, bytes, given);
  }
  if (bytes > 0 && given >= bytes)
    job.workspace = (char *)how.workspace + -(uintptr_t)how.workspace % WORKSPACE_ALIGNMENT;
  job.stream = how.stream;
  return context->launch ? context->launch(row, &job) : row->launch(&job);
}
