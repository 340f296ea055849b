/* Launching Hopper's product kernels (sm90_*.cu), and estimating their time. */
#include "block/gpu/launch.h"
#include "cuda/host/stack.h"

enum { MAX_STAGES = 16, LONG_SUM = 1024, BARRIER_BYTES = 16 };

typedef struct {
  int width, peers;
} sm90_config;

/* The view whose last axis is the contiguous one. */
static thin_tensor as_stored(const thin_tensor *operand) {
  return runs_of(operand) == ALONG_FIRST ? transposed(*operand) : *operand;
}

static int slots_for(const kernel_job *job) {
  return job->context->cuda->cluster_slots[((const sm90_config *)job->config)->peers];
}

static const char *refuses_operands(const kernel_job *job, task_shape shape) {
  const block_product *p = job->problem;
  const thin_tensor own = as_stored(&p->own), other = as_stored(&p->other);
  if (tensor_is_empty(&own) || tensor_is_empty(&other)) return "an input is empty";
  if (!cuda_can_map_stack(&own) || !cuda_can_map_stack(&other))
    return "each input needs contiguous rows or columns, aligned to 16 bytes, and no negative stride";
  return slots_for(job) == 0 ? "its cluster does not fit this GPU" : refuses_tasks(job, shape);
}

static thin_status map_panels(tensor_map *map, const thin_tensor *operand, int64_t rows, int depth) {
  const thin_tensor stored = as_stored(operand);
  if (runs_of(operand) == ALONG_SECOND) return cuda_map_stack(map, &stored, (int)rows, depth);
  return cuda_map_stack(map, &stored, depth, (int)smaller(rows, MAX_BOX_ROW));
}

static thin_status map_other(sm90_product_params *params, int rows, int depth) {
  const thin_tensor *other = &params->common.product.other;
  const int64_t tail = other->shape[2] % rows;
  if (tail > 0 && runs_of(other) == ALONG_SECOND)
    TRY(map_panels(&params->other_tail_map, other, tail, depth));
  return map_panels(&params->other_map, other, rows, depth);
}

/* In boxes of 64 by 64, if its rows are whole pieces of 16 bytes. */
static thin_status map_output(sm90_product_params *params) {
  const thin_tensor out = as_stored(&params->common.product.out);
  params->out_is_mapped = cuda_can_map_stack(&out) && out.shape[3] % 8 == 0;
  return params->out_is_mapped ? cuda_map_stack(&params->out_map, &out, 64, 64) : THIN_OK;
}

/* ---- A line at a time ---- */

static task_shape line_shape(const sm90_config *config) {
  return (task_shape){1, config->width * config->peers};
}

static const char *refuses_lines(const kernel_job *job) {
  const block_product *p = job->problem;
  const sm90_config *config = job->config;
  if (p->is_sampled && config->peers > 1) return "its output must be dense";
  return refuses_operands(job, line_shape(config));
}

/* The cost model, in microseconds unless a name says otherwise. */

/* Starting the kernel, and each block of a cluster. */
COST_TERMS lines_launch = 3.1, lines_peer = 0.5;
/* Each k of a tile: a row that it loads, how many times that blocks of 16 take, and a multiply-add. */
COST_TERMS lines_load = 35e-6, lines_narrow_factor = 1.9, lines_product = 0.37e-6;
/* The latency of each k for a tile that ends last: with blocks of 16, with others, and in a wide tile. */
COST_TERMS lines_narrow_k_alone = 20e-3, lines_k_alone = 12e-3, lines_wide_factor = 1.15;
/* The epilogue of a tile of 256, for each 64 rows of its block and once more. */
COST_TERMS lines_epilogue = 0.65, lines_sampled_epilogue = 1;

static double lines_cost(const kernel_job *job) {
  const block_product *p = job->problem;
  const sm90_config *config = job->config;
  const tile_load load = estimate_tiles(p, config->width * config->peers);
  const double block = p->layout.block, width = config->width;
  const double loaded = p->is_sampled ? width : fmin(width, (double)p->other.shape[2]);
  const double narrowness = block == 16 ? lines_narrow_factor : 1; /* L2 is slow to serve rows of 32 bytes */
  const double each_k =
      fmax(lines_load * narrowness * (loaded + block / config->peers), lines_product * block * width);
  const double each_end =
      (1 + block / 64) * (p->is_sampled ? lines_sampled_epilogue : lines_epilogue * width / 256);
  const double all_tiles = load.tiles / slots_for(job) * (load.depth * each_k + each_end);
  const double longest_tile = load.depth * (block == 16 ? lines_narrow_k_alone : lines_k_alone) *
                              (width > CONSUMER_WIDTH ? lines_wide_factor : 1);
  return lines_launch + lines_peer * config->peers + fmax(memory_cost(job), fmax(all_tiles, longest_tile));
}

static thin_status launch_lines(const kernel_job *job) {
  const block_product *p = job->problem;
  const sm90_config *config = job->config;
  const int block = p->layout.block, width = config->width;
  const int depth = p->is_sampled ? MAX_BOX_ROW : (int)smaller(block, MAX_BOX_ROW);

  /* A block that is alone on its SM persists, so that a tile's loads overlap the last one's store. Two blocks
   * overlap each other, and then the hardware deals out the tasks. That also evens out sampled tiles, whose
   * number varies from task to task, if they are long enough to hide a block's start. */
  const bool is_short = p->is_sampled && p->other.shape[3] < LONG_SUM;
  const int residents = width == CONSUMER_WIDTH ? 2 : is_short ? 1 : LINE_RESIDENTS(block);
  const bool persists = residents == 1 && (!p->is_sampled || is_short);
  const int store_buffers = width / CONSUMER_WIDTH * STORE_BUFFERS(block) * STORE_BUFFER_BYTES;
  const int budget = cuda_shared_bytes_each(job->context->cuda, residents) - store_buffers;
  const int stage_bytes = 2 * depth * (width + block) + BARRIER_BYTES;
  sm90_product_params params = {.stages = (int)smaller(budget / stage_bytes, MAX_STAGES),
                                .peers = config->peers};
  TRY(prepare_tasks(job, line_shape(config), &params.common));
  params.common.width = width;
  TRY(map_output(&params));
  TRY(map_panels(&params.own_map, &p->own, block, depth));
  TRY(map_other(&params, p->is_sampled ? block : width, depth));

  const int64_t clusters = smaller(params.common.tasks, persists ? slots_for(job) : INT32_MAX);
  const entry_name entry =
      name_entry(p->out.dtype, "sm90_block_%s_%d", depth > block ? "sampled" : "lines", block);
  const cuda_grid grid = {entry.text,          clusters * config->peers,
                          LINE_THREADS(width), store_buffers + params.stages * stage_bytes,
                          config->peers,       .dependent = true};
  return cuda_launch(job, &grid, &params);
}

/* ---- Sweeps ---- */

static task_shape sweep_shape(const kernel_job *job) {
  const block_product *p = job->problem;
  return (task_shape){SWEEP_HEIGHT / p->layout.block * ((const sm90_config *)job->config)->peers,
                      SWEEP_WIDTH};
}

static const char *refuses_sweep(const kernel_job *job) {
  const block_product *p = job->problem;
  if (p->is_sampled || p->layout.block > SWEEP_DEPTH)
    return "it needs a packed input with blocks of up to 64";
  return refuses_operands(job, sweep_shape(job));
}

static double waves_of(const kernel_job *job) {
  return (double)divide_up(count_tasks(job, sweep_shape(job)), slots_for(job));
}

/* Microseconds to start, and for a tile's epilogue. Then for each k that a tile sweeps: its fixed part, and
 * the part that falls with the block size. Then for each kept block of a line, of size 64 or smaller. */
COST_TERMS sweep_launch = 3, sweep_epilogue = 3.2, sweep_k = 2.1e-3, sweep_k_lookup = 39e-3,
           sweep_block_64 = 0.7, sweep_small_block = 0.27;

static double sweep_cost(const kernel_job *job) {
  const block_product *p = job->problem;
  const double block = p->layout.block, kept = estimate_tiles(p, SWEEP_WIDTH).depth;
  const double depth = (double)p->other.shape[3], lines = sweep_shape(job).lines;
  const double swept = block == SWEEP_DEPTH ? depth * (1 - pow(fmax(0, 1 - kept / depth), lines)) : depth;
  const double each_block = block == SWEEP_DEPTH ? sweep_block_64 : sweep_small_block;
  return sweep_launch + waves_of(job) * (sweep_epilogue + swept * (sweep_k + sweep_k_lookup / block) +
                                         kept / block * each_block);
}

/* For sweeps and patches. */
static thin_status launch_whole_stages(const kernel_job *job, const sm90_product_params *params,
                                       entry_name entry, int threads) {
  const int store_buffers = SWEEP_WIDTH / CONSUMER_WIDTH * STORE_BUFFERS(SWEEP_HEIGHT) * STORE_BUFFER_BYTES;
  const cuda_grid grid = {entry.text,    smaller(params->common.tasks, slots_for(job)) * params->peers,
                          threads,       store_buffers + SWEEP_STAGES * SWEEP_STAGE_BYTES + SWEEP_EXTRA_BYTES,
                          params->peers, .dependent = true};
  return cuda_launch(job, &grid, params);
}

static thin_status launch_sweep(const kernel_job *job) {
  const block_product *p = job->problem;
  const sm90_config *config = job->config;
  const int block = p->layout.block;
  sm90_product_params params = {.peers = config->peers};
  TRY(prepare_tasks(job, sweep_shape(job), &params.common));
  TRY(map_output(&params));
  TRY(map_panels(&params.own_map, &p->own, block, block));
  TRY(map_other(&params, 64, SWEEP_DEPTH));
  return launch_whole_stages(job, &params, name_entry(p->out.dtype, "sm90_block_sweep_%d", block),
                             SWEEP_THREADS);
}

/* ---- Patches ---- */

static const char *refuses_patches(const kernel_job *job) {
  const block_product *p = job->problem;
  if (!p->is_sampled || p->layout.block > 32) return "it needs a packed output with blocks of 16 or 32";
  return refuses_operands(job, sweep_shape(job));
}

/* Microseconds to start, for a patch's epilogue, and for each of its k. */
COST_TERMS patches_launch = 3, patches_epilogue = 10, patches_k = 22e-3;

/* As if no patch were empty. */
static double patches_cost(const kernel_job *job) {
  const block_product *p = job->problem;
  return patches_launch + waves_of(job) * (patches_epilogue + patches_k * (double)p->other.shape[3]);
}

static thin_status launch_patches(const kernel_job *job) {
  const block_product *p = job->problem;
  sm90_product_params params = {.peers = SWEEP_PEERS};
  TRY(prepare_tasks(job, sweep_shape(job), &params.common));
  TRY(map_panels(&params.own_map, &p->own, SWEEP_HEIGHT, SWEEP_DEPTH));
  TRY(map_panels(&params.other_map, &p->other, CONSUMER_WIDTH, SWEEP_DEPTH));
  return launch_whole_stages(job, &params, name_entry(p->out.dtype, "sm90_block_patches"), PATCH_THREADS);
}

#define ROW(name, kind, ...)                                      \
  {name,        TARGET_SM90,       DTYPES_16_BIT, refuses_##kind, \
   kind##_cost, product_workspace, launch_##kind, .config = &(const sm90_config){__VA_ARGS__}},

// clang-format off
const kernel block_sm90_matmul[] = {
    ROW("sm90_lines_256", lines, 256, 1)
    ROW("sm90_lines_256_pair", lines, 256, 2)
    ROW("sm90_lines_128", lines, 128, 1)
    ROW("sm90_sweep_pair", sweep, SWEEP_WIDTH, SWEEP_PEERS)
    ROW("sm90_patches_pair", patches, SWEEP_WIDTH, SWEEP_PEERS)
    {0},
};
// clang-format on
