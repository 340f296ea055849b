/* Which kernels a case times. */
#include <fnmatch.h>

#include "bench.h"

thin_status choose_kernels(const bench *run, const char *operation, kernel_planner plan, const void *operands,
                           void *plans, size_t most, size_t *count) {
  const char *pattern = run->kernel_pattern, *name, *serves;
  if (!pattern) return plan(operands, NULL, plans, (*count)++);
  set_error_message("no %s kernel matches '%s'; `thinmat info` lists them", operation, pattern);
  for (size_t at = 0; *count < most && (name = thin_kernel_name(run->context, at, &serves)); at++) {
    if (strcmp(serves, operation) != 0 || fnmatch(pattern, name, FNM_EXTMATCH) != 0) continue;
    thin_status status = plan(operands, name, plans, *count);
    if (status != THIN_UNSUPPORTED) TRY(status);
    *count += status == THIN_OK;
  }
  return *count > 0 ? THIN_OK : THIN_UNSUPPORTED;
}
