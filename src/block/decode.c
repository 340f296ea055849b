/* Launching the few-token kernel (decode.cuh), and estimating its time. */
#include <math.h>

#include "block/gpu_launch.h"

typedef struct {
  bool is_dependent;
  int warps;
  double early;
} decode_config;

static const task_shape shape = {1, DECODE_TOKENS};

static const char *refuses(const kernel_job *job) {
  const block_product *p = job->problem;
  if (p->is_sampled) return "its output must be dense";
  if (runs_of(&p->own) != ALONG_SECOND || runs_of(&p->other) != ALONG_SECOND || p->other.shape[3] % 8)
    return "both inputs must be contiguous along the sum, in aligned runs of 16 bytes";
  return refuses_tasks(job, shape);
}

static double cost(const kernel_job *job) {
  const block_product *p = job->problem;
  const cuda_device *device = job->context->cuda;
  const decode_config *config = job->config;
  const tile_load load = estimate_tiles(p, DECODE_TOKENS);
  const double cycles = load.tiles * load.depth * p->layout.block / 10 / device->sm_count;
  return (config->is_dependent ? 1.5 : 3.5) + fmax(memory_cost(job), cycles / device->cycles_per_us);
}

static thin_status launch(const kernel_job *job) {
  const block_product *p = job->problem;
  const decode_config *config = job->config;
  const int block = p->layout.block;
  decode_params params = {.early_blocks = 0};
  TRY(prepare_tasks(job, shape, &params.common));
  if (p->is_weight) {
    double early_bytes = config->early * job->context->cuda->l2_bytes;
    params.early_blocks = (int)ceil(early_bytes / (2.0 * block * block * p->layout.lengths[BY_ROW]));
  }
  const entry_name entry =
      name_entry(p->out.dtype, "sm%d_block_decode_%d", config->is_dependent ? 90 : 80, SM80_DEPTH(block));
  const cuda_grid grid = {entry.text, (int64_t)params.common.tasks * block / DECODE_ROWS, config->warps * 32,
                          .shared_bytes = sizeof(float[DECODE_MAX_WARPS][DECODE_TOKENS][DECODE_ROWS]),
                          .dependent = config->is_dependent};
  return cuda_launch(job, &grid, &params);
}

#define ROW(name, target, ...)       \
  {name,          target,            \
   DTYPES_16_BIT, refuses,           \
   cost,          product_workspace, \
   launch,        &(const decode_config){__VA_ARGS__}},
const kernel block_decode[] = {
    ROW("sm90_decode", TARGET_SM90, true, 4, 0.25) ROW("sm80_decode", TARGET_SM80, false, 8, 0){0},
};
