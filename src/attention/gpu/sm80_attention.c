/* Launching the mma attention kernels. */
#include "attention/attention.h"
#include "attention/gpu/launch.h"
#include "core/dtype.h"

static thin_status launch_side(const kernel_job *job, attention_params *params, layout_side side) {
  const attention_problem *p = &params->problem;
  const bool is_backward = p->d_o.data;
  const int size = padded_head_size(p);
  const int tokens = (int)smaller(p->layout.block, 64);
  plan_attention_tasks(job, params, side, tokens);
  const entry_name entry = name_entry(p->q.dtype, "sm80_attention_%s_%d", pass_name(p, side), size);
  const cuda_grid grid = {
      .entry = entry.text,
      .blocks = count_work_ids(params) * (side == BY_COLUMN ? divide_up(size, SM80_KEY_COLUMNS) : 1),
      .threads = 2 * tokens,
      .shared_bytes =
          SM80_STREAMED_BYTES(size) + (is_backward ? 4 * tokens * size + SM80_STATISTICS_BYTES : 0)};
  return cuda_launch(job, &grid, params);
}

static thin_status launch(const kernel_job *job) { return run_attention_on_gpu(job, launch_side, false); }

const kernel sm80_attention[] = {
    {"sm80_mma_attention", TARGET_SM80, DTYPES_16_BIT, refuses_attention_tasks,
     .workspace = attention_workspace, .launch = launch},
    {0},
};
