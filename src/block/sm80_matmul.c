/* Launching the product kernels that any GPU runs, and estimating their time. */
#include <math.h>

#include "block/gpu_launch.h"

static const task_shape shape = {1, SM80_WIDTH};

static const char *refuses(const kernel_job *job) { return refuses_tasks(job, shape); }

static double cost(const kernel_job *job) {
  const block_product *p = job->problem;
  const cuda_device *device = job->context->cuda;
  const tile_load load = estimate_tiles(p, SM80_WIDTH);
  const double cycles_for_each_k = fmax((p->layout.block + SM80_WIDTH) / 6.0, p->layout.block / 6.0);
  return 4 + memory_cost(job) +
         fmax(1, load.tiles / device->sm_count) * load.depth * cycles_for_each_k / device->cycles_per_us;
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
    {"sm80_fp32", TARGET_SM80, DTYPE_BIT(THIN_F32), refuses, .launch = launch},
    {0},
};
