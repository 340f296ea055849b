/* Launching the product kernels that any GPU runs, and estimating their time. */
#include "block/gpu/launch.h"

static const task_shape shape = {1, SM80_WIDTH};

static const char *refuses(const kernel_job *job) { return refuses_tasks(job, shape); }

/* The cost model, in microseconds. */

/* Starting the kernel, and a tile's epilogue: its fixed part, and each row of its block. */
COST_TERMS block_mma_launch = 4, block_mma_tile = 1, block_mma_tile_row = 0.015625;
/* Each k of a tile: its fixed part, each row of the block, and its latency if the tile has an SM to itself.
 */
COST_TERMS block_mma_k = 9e-3, block_mma_k_row = 0.11e-3, block_mma_k_alone = 30e-3, block_fp32_k = 15e-3,
           block_fp32_k_row = 2.1e-3, block_fp32_k_alone = 0.23;

static double cost(const kernel_job *job) {
  const block_product *p = job->problem;
  const tile_load load = estimate_tiles(p, SM80_WIDTH);
  const bool is_fp32 = p->out.dtype == THIN_F32;
  const double each_k = is_fp32 ? block_fp32_k + block_fp32_k_row * p->layout.block
                                : block_mma_k + block_mma_k_row * p->layout.block;
  const double each_tile = block_mma_tile + block_mma_tile_row * p->layout.block + load.depth * each_k;
  const double longest_tile = load.depth * (is_fp32 ? block_fp32_k_alone : block_mma_k_alone);
  return block_mma_launch + memory_cost(job) +
         fmax(load.tiles / job->context->cuda->sm_count * each_tile, longest_tile);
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
