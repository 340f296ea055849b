/* Launching the product kernels that any GPU runs, and estimating their time. */
#include "block/gpu/launch.h"

static const task_shape shape = {1, SM80_WIDTH};

static const char *refuses(const kernel_job *job) { return refuses_tasks(job, shape); }

static double cost(const kernel_job *job) {
  const block_product *p = job->problem;
  const tile_load load = estimate_tiles(p, SM80_WIDTH);
  const bool is_fp32 = p->out.dtype == THIN_F32;
  const double each_k = is_fp32 ? 15e-3 + 2.1e-3 * p->layout.block : 9e-3 + 0.11e-3 * p->layout.block;
  const double each_tile = 1 + p->layout.block / 64.0 + load.depth * each_k;
  const double longest_tile = load.depth * (is_fp32 ? 0.23 : 30e-3);
  return 4 + memory_cost(job) + fmax(load.tiles / job->context->cuda->sm_count * each_tile, longest_tile);
}

static thin_status launch(const kernel_job *job) {
  const block_product *p = job->problem;
  product_params params;
  TRY(prepare_tasks(job, shape, &params));
  const int block = p->layout.block;
  const entry_name entry = name_entry(p->out.dtype, "sm80_block_matmul_%d", block);
  int shared = p->out.dtype == THIN_F32 ? FP32_SHARED_BYTES(block) : SM80_STAGES * SM80_STAGE_BYTES(block);
  return cuda_launch(job, &(cuda_grid){entry.text, params.tasks, SM80_THREADS, .shared_bytes = shared},
                     &params);
}

const kernel block_sm80_matmul[] = {
    {"sm80_mma", TARGET_SM80, DTYPES_16_BIT, refuses, cost, product_workspace, .launch = launch},
    {"sm80_fp32", TARGET_SM80, DTYPE_BIT(THIN_F32), refuses, cost, .launch = launch},
    {0},
};
