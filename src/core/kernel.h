/* Kernel tables, and the choice among their rows. Dispatch, the tests and the benchmark all read them. */
#pragma once

#include "core/context.h"

enum { WORKSPACE_ALIGNMENT = 256 };

/* One checked call, as a kernel sees it. */
typedef struct kernel_job {
  const thin_context *context;
  const void *problem; /* the operation's own struct */
  const void *config;  /* from the kernel's row */
  void *stream;        /* this and the workspace are set only for `launch` */
  void *workspace;     /* aligned to WORKSPACE_ALIGNMENT */
} kernel_job;

typedef struct kernel {
  const char *name;
  kernel_target target;
  unsigned dtypes;
  const char *(*refuses)(const kernel_job *); /* why it cannot serve the job, or null; optional */
  double (*cost)(const kernel_job *);         /* estimated microseconds; optional where there is no choice */
  size_t (*workspace)(const kernel_job *);    /* bytes; optional */
  thin_status (*launch)(const kernel_job *);
  const void *config;
  /* For a job that needs no workspace: the bytes of one that makes it faster, with the same bits. Plans ask
   * for them, and a call that has fewer gets a null workspace. Optional. */
  size_t (*helpful_workspace)(const kernel_job *);
} kernel;

typedef struct {
  const char *name;
  /* A null-terminated list of arrays, one for each kernel file. An array ends with a row that has no name. */
  const kernel *const *files;
} kernel_table;

/* Declares the named constants of a cost model, whose names must be unique in the library. They are variables
 * only in the build that scripts/fit_costs.py loads, which fits them to measured times. */
#ifdef THINMAT_FITTING
#define COST_TERMS THIN_API __attribute__((weak)) double
#else
#define COST_TERMS static const double
#endif

/* Row `index` among those that the device runs, or null past the last. */
const kernel *kernel_at(const kernel_table *op, const thin_context *context, size_t index);

/* Chooses a kernel, and launches it or reports the plan. A null problem is one with nothing to compute. */
thin_status dispatch(const kernel_table *op, const thin_context *context, thin_dtype dtype,
                     const void *problem, const thin_call *call);
