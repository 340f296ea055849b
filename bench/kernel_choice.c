/* Which kernels a case times. */
#include <fnmatch.h>

#include "report.h"

thin_status plan_call(bench *run, const contender *each, const char *kernel, thin_call *call) {
  thin_plan plan = {.size = sizeof plan};
  *call = (thin_call){sizeof *call, run->stream, .kernel = kernel, .plan = &plan};
  const thin_status status = each->call(each->state, 0);
  *call =
      (thin_call){sizeof *call, run->stream, .workspace_bytes = plan.workspace_bytes, .kernel = plan.kernel};
  return status == THIN_OK ? case_allocate(run, plan.workspace_bytes, &call->workspace) : status;
}

static thin_status add_kernel(bench *run, const char *kernel, contender model, kernel_choice *chosen) {
  sparse_call *made = &chosen->calls[chosen->count];
  made->operands = model.state;
  model.state = made;
  TRY(plan_call(run, &model, kernel, &made->call));
  chosen->contenders[chosen->count++] = model;
  return THIN_OK;
}

thin_status choose_kernels(bench *run, const char *operation, contender model, kernel_choice *chosen) {
  const char *pattern = run->kernel_pattern, *name, *serves;
  *chosen = (kernel_choice){0};
  if (!pattern) return add_kernel(run, NULL, model, chosen);
  set_error_message("no %s kernel matches '%s'; `thinmat info` lists them", operation, pattern);
  for (size_t at = 0; chosen->count < MAX_KERNELS && (name = thin_kernel_name(run->context, at, &serves));
       at++) {
    if (strcmp(serves, operation) != 0 || fnmatch(pattern, name, FNM_EXTMATCH) != 0) continue;
    thin_status status = add_kernel(run, name, model, chosen);
    if (status != THIN_UNSUPPORTED) TRY(status);
  }
  return chosen->count > 0 ? THIN_OK : THIN_UNSUPPORTED;
}

void report_kernels(bench *run, const kernel_choice *chosen, measurement model) {
  for (size_t at = 0; at < chosen->count; at++) {
    model.kernel = chosen->calls[at].call.kernel;
    model.error = chosen->errors[at];
    model.sparse = &chosen->contenders[at];
    report_row(run, &model);
  }
}
