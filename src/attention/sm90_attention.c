/* Launching Hopper's attention kernels. */
#include <stdio.h>
#include <stdlib.h>

#include "attention/attention.h"
#include "attention/gpu_operands.h"
#include "core/dtype.h"
#include "core/status.h"
#include "cuda/driver.h"
#include "cuda/stack.h"

typedef struct {
  int tile, teams;
  const char *stems[2]; /* by the side that is owned */
  int patience;
} sm90_config;

static const char *refuses(const kernel_job *job) {
  const attention_problem *p = job->problem;
  if (p->size > 128) return "it takes head sizes up to 128";
  if (!p->d_o.data && p->layout.block != ((const sm90_config *)job->config)->tile) return "tuning";
  return p->layout.block < ((const sm90_config *)job->config)->tile ? "the blocks are too small" : NULL;
}

static thin_status launch_side(const kernel_job *job, attention_params *common, layout_side side) {
  const sm90_config *config = job->config;
  const attention_problem *p = &common->problem;
  int64_t tasks;
  TRY(plan_attention_tasks(job, common, side, config->tile * config->teams, &tasks));
  sm90_attention_params params = {.common = *common, .tickets = (int *)job->workspace + side, .patience = config->patience};
  const thin_tensor *operands[2][2] = {{&p->q, &p->d_o}, {&p->k, &p->v}};
  for (int which = 0; which < 2; which++) {
    if (operands[side][which]->data) TRY(cuda_map_stack(&params.own[which], operands[side][which], config->tile, 64));
    TRY(cuda_map_stack(&params.streamed[which], operands[1 - side][which], config->tile, 64));
  }
  char entry[64];
  snprintf(entry, sizeof entry, "sm90_attention_%s_%d_%s", config->stems[side], p->size > 64 ? 128 : 64,
           p->q.dtype == THIN_BF16 ? "bf16" : "f16");
  const cuda_grid grid = {.entry = entry,
                          .blocks = smaller(tasks, job->context->cuda->sm_count),
                          .threads = 2 * config->tile * config->teams + 128,
                          .shared_bytes = SM90_SHARED_BYTES};
  return cuda_launch(job, &grid, &params);
}

static thin_status launch(const kernel_job *job) {
  TRY(DRIVER(cuMemsetD8Async, job->workspace, 0, sizeof(int[2]), job->stream));
  return run_attention_on_gpu(job, launch_side);
}

#define ROW(name, ...) \
  { name, TARGET_SM90, DTYPES_16_BIT, refuses, NULL, attention_workspace, launch, &(const sm90_config){__VA_ARGS__} }

const kernel sm90_attention[] = {
    ROW("sm90_wgmma_128", 128, 1, {"128"}, 1000),
    ROW("sm90_wgmma_128forced", 128, 1, {"128forced"}, 1000),
    ROW("sm90_wgmma_128free", 128, 1, {"128free"}, 1000),
    ROW("sm90_wgmma_128eager", 128, 1, {"128eager"}, 1000),
    ROW("sm90_wgmma_128series", 128, 1, {"128series"}, 1000),
    ROW("sm90_wgmma_64", 64, 3, {"64"}, 1000),
    ROW("sm90_wgmma_64p2", 64, 3, {"64"}, 2),
    ROW("sm90_wgmma_64p4", 64, 3, {"64"}, 4),
    ROW("sm90_wgmma_64two", 64, 2, {"64two"}, 1000),
    ROW("sm90_wgmma_64twop1", 64, 2, {"64two"}, 1),
    ROW("sm90_wgmma_64twop2", 64, 2, {"64two"}, 2),
    {0},
};

const kernel sm90_attention_backward[] = {
    ROW("sm90_wgmma_backward", 64, 2, {"query_gradient", "key_gradients"}, 1000),
    ROW("sm90_wgmma_backwardearly", 64, 2, {"query_gradient", "early"}, 1000),
    ROW("sm90_wgmma_backwardearlyp1", 64, 2, {"query_gradient", "early"}, 1),
    ROW("sm90_wgmma_backwardp1", 64, 2, {"query_gradient", "key_gradients"}, 1),
    ROW("sm90_wgmma_backwardp2", 64, 2, {"query_gradient", "key_gradients"}, 2),
    {0},
};
