/* Launching the GPU's product kernels, and estimating their time. */
#include <math.h>
#include <stdio.h>

#include "block/block.h"
#include "block/gpu_params.h"
#include "core/dtype.h"
#include "core/status.h"
#include "core/tensor.h"
#include "cuda/launch.h"
#include "cuda/stack.h"

enum {
  MAX_STAGES = 16,
  BARRIER_BYTES = 16,
  RESERVED_SHARED_BYTES = 1024,
  TASKS_PER_SM = 4,
  ENTRY_BYTES = 48
};

typedef struct {
  int width;
  double bytes_per_cycle, multiply_adds_per_cycle; /* what an SM sustains */
} tile_config;

static int width_of(const kernel_job *job) { return ((const tile_config *)job->config)->width; }

static run_direction runs_of(const thin_tensor *stack, int bytes) {
  if (runs_are_aligned(stack, 3, bytes)) return ALONG_SECOND;
  return runs_are_aligned(stack, 2, bytes) ? ALONG_FIRST : SCATTERED;
}

static int64_t lines_in_all(const block_product *p) {
  return (int64_t)p->batch * p->heads * p->layout.lengths[p->side];
}

/* The host does not know the lines' lengths. A sampled line gets a task for each tile of the average line, or
 * more if that leaves SMs idle, and its tasks take its tiles in turn. */
static int64_t parts_of(const kernel_job *job) {
  const block_product *p = job->problem;
  int64_t most = divide_up(p->other.shape[2], width_of(job));
  if (!p->is_sampled) return most;
  double tiles = blocks_in_all(&p->layout, p->batch, p->heads) * p->layout.block / width_of(job);
  double tasks = fmax(tiles, TASKS_PER_SM * job->context->cuda->sm_count);
  return smaller(most, (int64_t)ceil(tasks / (double)lines_in_all(p)));
}

static const char *refuses_size(const kernel_job *job) {
  return lines_in_all(job->problem) * parts_of(job) > THIN_MAX_SIZE ? "there are too many tiles" : NULL;
}

static product_params describe(const kernel_job *job) {
  const block_product *p = job->problem;
  int64_t parts = parts_of(job);
  /* A band's share of `other` should stay in L2 while all the lines pass over it. */
  double part_bytes =
      (double)p->other.shape[2] * (double)p->other.shape[3] * dtype_bytes(p->other.dtype) / (double)parts;
  return (product_params){.product = *p,
                          .own_runs = runs_of(&p->own, 16),
                          .other_runs = runs_of(&p->other, 16),
                          .out_runs = runs_of(&p->out, 8),
                          .width = width_of(job),
                          .parts = (int)parts,
                          .band = 1 + (int)(job->context->cuda->l2_bytes / 4.0 / (part_bytes + 1)),
                          .tasks = (int)(lines_in_all(p) * parts)};
}

static double cost(const kernel_job *job) {
  const block_product *p = job->problem;
  const tile_config *config = job->config;
  const cuda_device *device = job->context->cuda;
  double block = p->layout.block, width = config->width,
         blocks = blocks_in_all(&p->layout, p->batch, p->heads);
  double lines = (double)lines_in_all(p), tiles = lines * (double)parts_of(job),
         depth = blocks / lines * block;
  if (p->is_sampled) {
    tiles = blocks * block / width + lines / 2;
    depth = (double)p->other.shape[3];
  }
  double cycles = depth * fmax(2 * (block + width) / config->bytes_per_cycle,
                               block * width / config->multiply_adds_per_cycle);
  return fmax(1, tiles / device->sm_count) * cycles / device->cycles_per_us;
}

static const char *suffix_of(const block_product *p) {
  return p->out.dtype == THIN_F32 ? "f32" : p->out.dtype == THIN_F16 ? "f16" : "bf16";
}

static thin_status launch_sm80(const kernel_job *job) {
  const block_product *p = job->problem;
  const product_params params = describe(job);
  const int block = p->layout.block;
  char entry[ENTRY_BYTES];
  snprintf(entry, sizeof entry, "sm80_block_matmul_%d_%s", block, suffix_of(p));
  int shared = p->out.dtype == THIN_F32 ? FP32_SHARED_BYTES(block) : SM80_STAGES * SM80_STAGE_BYTES(block);
  return cuda_launch(job, &(cuda_grid){entry, params.tasks, SM80_THREADS, .shared_bytes = shared}, &params);
}

static const char *refuses_decode(const kernel_job *job) {
  const block_product *p = job->problem;
  if (p->is_sampled) return "its output must be dense";
  if (runs_of(&p->own, 16) != ALONG_SECOND || runs_of(&p->other, 16) != ALONG_SECOND || p->other.shape[3] % 8)
    return "both inputs must be contiguous along the sum, in aligned runs of 16 bytes";
  return refuses_size(job);
}

static double decode_cost(const kernel_job *job) {
  const block_product *p = job->problem;
  const cuda_device *device = job->context->cuda;
  double bytes = 2 * blocks_in_all(&p->layout, p->batch, p->heads) * p->layout.block * p->layout.block;
  return bytes * (double)parts_of(job) / ((const tile_config *)job->config)->bytes_per_cycle /
         device->sm_count / device->cycles_per_us;
}

static thin_status launch_decode(const kernel_job *job) {
  const block_product *p = job->problem;
  const product_params params = describe(job);
  char entry[ENTRY_BYTES];
  snprintf(entry, sizeof entry, "sm80_block_decode_%d_%s", SM80_DEPTH(p->layout.block), suffix_of(p));
  cuda_grid grid = {entry, (int64_t)params.tasks * p->layout.block / DECODE_ROWS, DECODE_WARPS * 32,
                    .shared_bytes = sizeof(float[DECODE_WARPS][DECODE_TOKENS][DECODE_ROWS])};
  return cuda_launch(job, &grid, &params);
}

/* The view whose last axis is the contiguous one. */
static thin_tensor as_stored(const thin_tensor *operand) {
  return runs_of(operand, 16) == ALONG_FIRST ? transposed(*operand) : *operand;
}

static const char *refuses_sm90(const kernel_job *job) {
  const block_product *p = job->problem;
  const thin_tensor own = as_stored(&p->own), other = as_stored(&p->other);
  if (tensor_is_empty(&own) || tensor_is_empty(&other)) return "an input is empty";
  if (!cuda_can_map_stack(&own) || !cuda_can_map_stack(&other))
    return "each input needs contiguous rows or columns, aligned to 16 bytes, and no negative stride";
  return refuses_size(job);
}

static thin_status map_operand(tensor_map *map, const thin_tensor *operand, int rows, int depth) {
  const thin_tensor stored = as_stored(operand);
  if (runs_of(operand, 16) == ALONG_SECOND) return cuda_map_stack(map, &stored, rows, depth);
  return cuda_map_stack(map, &stored, depth, (int)smaller(rows, MAX_BOX_ROW));
}

static thin_status launch_sm90(const kernel_job *job) {
  const block_product *p = job->problem;
  const cuda_device *device = job->context->cuda;
  const int block = p->layout.block, width = width_of(job);
  const int depth = p->is_sampled ? MAX_BOX_ROW : (int)smaller(block, MAX_BOX_ROW);
  const int residents = width == CONSUMER_WIDTH ? 2 : BLOCK_SM90_RESIDENTS(block);
  const int budget = (device->shared_bytes + RESERVED_SHARED_BYTES) / residents - RESERVED_SHARED_BYTES;
  const int stage_bytes = 2 * depth * (width + block) + BARRIER_BYTES;
  sm90_product_params params = {.common = describe(job),
                                .stages = (int)smaller(budget / stage_bytes, MAX_STAGES)};
  TRY(map_operand(&params.own_map, &p->own, block, depth));
  TRY(map_operand(&params.other_map, &p->other, p->is_sampled ? block : width, depth));

  /* A block that is alone on its SM persists, so that a tile's loads overlap the last one's store. Two blocks
   * overlap each other, and then the hardware deals out the tasks. */
  char entry[ENTRY_BYTES];
  snprintf(entry, sizeof entry, "sm90_block_matmul_%dx%d_%s", block, depth, suffix_of(p));
  cuda_grid grid = {entry,
                    residents == 1 ? smaller(params.common.tasks, device->sm_count) : params.common.tasks,
                    BLOCK_SM90_THREADS(width), .shared_bytes = params.stages * stage_bytes};
  return cuda_launch(job, &grid, &params);
}

#define CONFIG(...) (&(const tile_config){__VA_ARGS__})

const kernel block_gpu_matmul[] = {
    {"sm90_wgmma_256", TARGET_SM90, DTYPES_16_BIT, refuses_sm90, cost, NULL, launch_sm90,
     CONFIG(256, 30, 3500)},
    {"sm90_wgmma_128", TARGET_SM90, DTYPES_16_BIT, refuses_sm90, cost, NULL, launch_sm90,
     CONFIG(128, 30, 3500)},
    {"sm80_mma", TARGET_SM80, DTYPES_16_BIT, refuses_size, cost, NULL, launch_sm80,
     CONFIG(SM80_WIDTH, 16, 1500)},
    {"sm80_decode", TARGET_SM80, DTYPES_16_BIT, refuses_decode, decode_cost, NULL, launch_decode,
     CONFIG(DECODE_TOKENS, 16, 0)},
    {"sm80_fp32", TARGET_SM80, DTYPE_BIT(THIN_F32), refuses_size, NULL, NULL, launch_sm80,
     CONFIG(SM80_WIDTH, 0, 0)},
    {0},
};
