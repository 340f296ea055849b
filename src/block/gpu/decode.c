/* Launching the few-token kernel (decode.cuh), and estimating its time. */
#include "block/gpu/launch.h"

static const task_shape shape = {1, DECODE_TOKENS};

static bool is_dependent(const kernel_job *job) { return *(const bool *)job->config; }

static const char *refuses(const kernel_job *job) {
  const block_product *p = job->problem;
  if (p->is_sampled) return "its output must be dense";
  if (runs_of(&p->own) != ALONG_SECOND || runs_of(&p->other) != ALONG_SECOND ||
      p->other.shape[3] * dtype_bytes(p->other.dtype) % 16)
    return "both inputs must be contiguous along the sum, in aligned runs of 16 bytes";
  return refuses_tasks(job, shape);
}

/* Microseconds to start with and without dependent launch, and for each task of an SM. Then the bytes that an
 * SM reads from L2 in a microsecond. */
COST_TERMS block_decode_dependent_launch = 1.9, block_decode_launch = 3.4, block_decode_task = 0.48,
           block_decode_fp32_rate = 20e3, block_decode_rate = 32e3;

/* Each DECODE_TOKENS take their own pass over the blocks: the first from memory, and the others through L2.
 */
static double cost(const kernel_job *job) {
  const block_product *p = job->problem;
  const tile_load load = estimate_tiles(p, DECODE_TOKENS);
  const double later_tiles =
      load.tiles * (1 - 1 / fmax(1, (double)divide_up(p->other.shape[2], DECODE_TOKENS)));
  const double bytes = later_tiles * load.depth * p->layout.block * dtype_bytes(p->own.dtype);
  const double passes = bytes / (p->own.dtype == THIN_F32 ? block_decode_fp32_rate : block_decode_rate) /
                        job->context->cuda->sm_count;
  const double tasks = load.tiles * p->layout.block / DECODE_ROWS / job->context->cuda->sm_count;
  return (is_dependent(job) ? block_decode_dependent_launch : block_decode_launch) +
         fmax(memory_cost(job) + passes, block_decode_task * tasks);
}

static thin_status launch(const kernel_job *job) {
  const block_product *p = job->problem;
  product_params params;
  TRY(prepare_tasks(job, shape, &params));

  /* Fewer warps leave room for the next kernel's blocks, if there are enough blocks to keep the memory busy.
   */
  const int64_t blocks = (int64_t)params.tasks * p->layout.block / DECODE_ROWS;
  const bool is_crowded = is_dependent(job) && blocks > 2L * job->context->cuda->sm_count;
  const entry_name entry = name_entry(p->out.dtype, "sm%d_block_decode", is_dependent(job) ? 90 : 80);
  const cuda_grid grid = {entry.text, blocks, 32 * (is_crowded ? DECODE_MAX_WARPS / 2 : DECODE_MAX_WARPS),
                          .shared_bytes = sizeof(float[DECODE_MAX_WARPS][DECODE_TOKENS][DECODE_ROWS]),
                          .dependent = is_dependent(job)};
  return cuda_launch(job, &grid, &params);
}

const kernel block_decode[] = {
    {"sm90_decode", TARGET_SM90, DTYPES_FLOAT, refuses, cost, product_workspace, launch,
     .config = &(const bool){true}},
    {"sm80_decode", TARGET_SM80, DTYPES_FLOAT, refuses, cost, product_workspace, launch,
     .config = &(const bool){false}},
    {0},
};
