/* The order in which a selection's kernels run, and their workspace, which every device shares. */
#pragma once

#include "attention/format/selection.h"
#include "core/kernel.h"

/* What a device does. Its rows of both tables have one of these as their config. */
typedef struct {
  thin_status (*pool)(const kernel_job *, const pooling *);
  thin_status (*attend_samples)(const kernel_job *, const selection_problem *, bool of_probes);
  thin_status (*run_step)(const kernel_job *, const selection_problem *);
  thin_status (*fill)(const kernel_job *, const selection_problem *);

  /* Optional: which operands the kernels take as they lie. The others go through copies. */
  bool (*takes)(const thin_tensor *);
  thin_status (*copy)(const kernel_job *, const thin_tensor *from, const thin_tensor *to);
} selection_kernels;

size_t selection_workspace(const kernel_job *job);
thin_status launch_selection(const kernel_job *job);

extern const kernel gpu_selection[];
