/* Launching Hopper's attention kernels. */
#include "attention/attention.h"
#include "attention/gpu/launch.h"
#include "core/dtype.h"
#include "core/status.h"
#include "cuda/host/driver.h"
#include "cuda/host/stack.h"

static const char *refuses(const kernel_job *job) {
  const attention_problem *p = job->problem;
  if (p->layout.block < 64) return "it takes blocks of 64 and 128";
  if (p->d_o.data && p->size > 128) return "its backward pass takes head sizes up to 128";
  return refuses_attention_tasks(job);
}

static thin_status launch_side(const kernel_job *job, attention_params *common, layout_side side) {
  const attention_problem *p = &common->problem;
  const bool is_backward = p->d_o.data;
  const int size = padded_head_size(p);
  const int tile = is_backward ? SM90_BACKWARD_TILE : size > 128 ? 64 : p->layout.block;
  const int consumers = is_backward ? SM90_BACKWARD_CONSUMERS : SM90_FORWARD_CONSUMERS(tile, size);
  plan_attention_tasks(job, common, side, consumers * SM90_OWN_TOKENS);
  sm90_attention_params params = {.common = *common, .work_counter = (int *)job->workspace + side};
  for (int which = 0; which < (!is_backward ? 1 : side == BY_ROW ? 3 : 2); which++)
    TRY(cuda_map_stack(&params.own[which], attention_operand(p, side, which), SM90_OWN_TOKENS, 64));
  for (int which = 0; which < 2; which++)
    TRY(cuda_map_stack(&params.streamed[which], attention_operand(p, 1 - (int)side, which), tile, 64));
  const entry_name entry = name_entry(p->q.dtype, "sm90_%d_attention_%s_%d", tile, pass_name(p, side), size);
  const cuda_grid grid = {.entry = entry.text,
                          .blocks = smaller(count_work_ids(common), job->context->cuda->sm_count),
                          .threads = SM90_THREADS(consumers),
                          .shared_bytes = SM90_SHARED_BYTES};
  return cuda_launch(job, &grid, &params);
}

static thin_status launch(const kernel_job *job) {
  TRY(DRIVER(cuMemsetD8Async, job->workspace, 0, sizeof(int[2]), job->stream)); /* each side's work ids */
  return run_attention_on_gpu(job, launch_side, true);
}

const kernel sm90_attention[] = {
    {"sm90_wgmma_attention", TARGET_SM90, DTYPES_16_BIT, refuses, .workspace = attention_workspace,
     .launch = launch},
    {0},
};
