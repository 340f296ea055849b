/* Launching the attention kernel that splits the keys. */
#include "attention/attention.h"
#include "attention/gpu/launch.h"
#include "core/dtype.h"
#include "core/status.h"

enum { MOST_WARPS_PER_SM = 8, LEAST_SLICES = 2 };

typedef struct {
  int architecture;
} split_config;

static const char *refuses(const kernel_job *job) {
  const attention_problem *p = job->problem;
  return p->lengths[BY_ROW] > SPLIT_ROWS ? "it takes at most 16 queries" : refuses_attention_tasks(job);
}

static int64_t count_rows(const attention_problem *p) {
  return (int64_t)p->batch * p->heads * p->lengths[BY_ROW];
}

static int64_t count_tasks(const split_attention_params *params) {
  return (int64_t)params->problem.batch * params->problem.key_heads * params->tasks_per_group;
}

/* Takes as many splits as can all run at once. Gives the bytes of the workspace. */
static size_t plan_splits(const kernel_job *job, split_attention_params *params) {
  const attention_problem *p = &params->problem;
  const cuda_device *device = job->context->cuda;
  const int size = padded_head_size(p);
  params->heads_each = SPLIT_ROWS / p->lengths[BY_ROW];
  params->tasks_per_group = (int32_t)divide_up(p->group, params->heads_each);
  const int64_t warps =
      device->sm_count *
      smaller(MOST_WARPS_PER_SM, device->shared_bytes / (SPLIT_SHARED_BYTES(size) + RESERVED_SHARED_BYTES));
  const int64_t slices = divide_up(p->lengths[BY_COLUMN], 16);
  params->splits = (int32_t)larger(1, smaller(warps / count_tasks(params), slices / LEAST_SLICES));

  size_t used = attention_workspace(job);
  const int64_t parts = count_rows(p) * params->splits;
  params->sums = take_workspace(job, &used, parts * size * (int64_t)sizeof(float));
  params->weights = take_workspace(job, &used, parts * (int64_t)sizeof(float[2]));
  return used;
}

static size_t workspace(const kernel_job *job) {
  return plan_splits(job, &(split_attention_params){.problem = *(const attention_problem *)job->problem});
}

static thin_status launch_side(const kernel_job *job, attention_params *common, layout_side side) {
  (void)side;
  split_attention_params params = {.problem = common->problem};
  plan_splits(job, &params);
  const attention_problem *p = &params.problem;
  const int size = padded_head_size(p);
  const int architecture = ((const split_config *)job->config)->architecture;
  const entry_name split = name_entry(p->q.dtype, "sm%d_attention_split_%d", architecture, size),
                   merge = name_entry(p->q.dtype, "sm%d_attention_merge", architecture);
  const cuda_grid splitting = {.entry = split.text,
                               .blocks = count_tasks(&params) * params.splits,
                               .threads = 32,
                               .shared_bytes = SPLIT_SHARED_BYTES(size),
                               .dependent = architecture == 90};
  const cuda_grid merging = {.entry = merge.text,
                             .blocks = count_rows(p) * (size / MERGE_COLUMNS / MERGE_WARPS),
                             .threads = 32 * MERGE_WARPS,
                             .dependent = splitting.dependent};
  TRY(cuda_launch(job, &splitting, &params));
  return cuda_launch(job, &merging, &params);
}

static thin_status launch(const kernel_job *job) { return run_attention_on_gpu(job, launch_side, false); }

#define ROW(arch)                 \
  {"sm" #arch "_split_attention", \
   TARGET_SM##arch,               \
   DTYPES_16_BIT,                 \
   refuses,                       \
   .workspace = workspace,        \
   .launch = launch,              \
   .config = &(const split_config){arch}},

const kernel split_attention[] = {ROW(90) ROW(80){0}};
