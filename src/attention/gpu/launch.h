/* What every GPU attention kernel needs around its launch. */
#pragma once

#include "attention/gpu/params.h"
#include "cuda/host/launch.h"

/* The workspace starts with this many bytes for the kernel's own use. */
enum { KERNEL_SCRATCH_BYTES = WORKSPACE_ALIGNMENT };

size_t attention_workspace(const kernel_job *job);

/* Gives the next `bytes` of the workspace, of which `used` are taken. */
void *take_workspace(const kernel_job *job, size_t *used, int64_t bytes);

/* Calls `launch` for each side that has something to compute. Operands with awkward strides go through copies
 * in the workspace, and the backward pass gets its statistics first, unless the kernel for dq writes them. */
typedef thin_status (*side_launcher)(const kernel_job *job, attention_params *params, layout_side side);
thin_status run_attention_on_gpu(const kernel_job *job, side_launcher launch, bool dq_finds_statistics);

/* Why the tasks could not be numbered, for a kernel that takes at least 64 tokens or a block at a time. */
const char *refuses_attention_tasks(const kernel_job *job);

/* Orders the tasks of a kernel that takes `tokens` own tokens at a time. */
void plan_attention_tasks(const kernel_job *job, attention_params *params, layout_side side, int tokens);

/* As the kernels' names spell it. */
static inline const char *pass_name(const attention_problem *p, layout_side side) {
  return !p->d_o.data ? "forward" : side == BY_ROW ? "query_gradient" : "key_gradients";
}
