/* Launching this family's GPU kernels. */
#include "cuda/host/launch.h"
#include "core/status.h"
#include "core/tensor.h"
#include "gather/gather.h"
#include "gather/gpu/params.h"

static matrix_params matrix_of(const thin_tensor *matrix) {
  return (matrix_params){matrix->data, matrix->strides[0], matrix->strides[1]};
}

static vector_params vector_of(const thin_tensor *vector) {
  return (vector_params){vector->data, vector->strides[0]};
}

static list_params list_of(const neuron_list *list, int64_t neurons) {
  return (list_params){vector_of(&list->indices),
                       list->count.data,
                       (int)list->length,
                       (int)neurons,
                       list->indices.dtype == THIN_I64,
                       list->count.dtype == THIN_I64};
}

static bool is_in_whole_pieces(const thin_tensor *matrix) {
  if (!matrix->rank || tensor_is_empty(matrix)) return true;
  int bytes = dtype_bytes(matrix->dtype);
  return rows_are_aligned(matrix, PIECE_BYTES) && matrix->shape[1] * bytes % PIECE_BYTES == 0 &&
         matrix->strides[0] * bytes <= UINT32_MAX;
}

static const char *refuses_unless_in_whole_pieces(const gather_problem *p) {
  if (is_in_whole_pieces(&p->project.x) && is_in_whole_pieces(&p->project.weight) &&
      is_in_whole_pieces(&p->project.up) && is_in_whole_pieces(&p->combine.weight)) {
    return NULL;
  }
  return "it needs contiguous rows that start on, and are a multiple of, 16 bytes, under 4 GiB apart";
}

/* Microseconds to read every listed row once. */
static double memory_cost(const kernel_job *job) {
  const gather_problem *p = job->problem;
  double matrices = p->projects + (p->project.up.rank != 0) + p->combines;
  double bytes = matrices * (double)p->list.length * (double)p->hidden * dtype_bytes(p->dtype);
  return bytes / job->context->cuda->bytes_per_us;
}

typedef enum { METHOD_fma, METHOD_mma, METHOD_tiled, METHOD_strided } tile_method;

typedef struct {
  const char *project_stem, *combine_stem;
  bool hopper;
  tile_method method;
  int tokens, rows, project_depth, combine_depth, blocks_per_sm;
} tile_config;

/* ---- Projecting ---- */

/* The fewest warps that cover a row in the fewest rounds of loads. */
static int project_warps(const gather_problem *p, const tile_config *tile) {
  if (tile->method == METHOD_tiled) return TILED_THREADS / 32;
  int64_t round_bytes = (int64_t)tile->project_depth * PIECE_BYTES * (tile->method == METHOD_mma ? 4 : 32);
  int64_t rounds = larger(1, divide_up(p->hidden * dtype_bytes(p->dtype), round_bytes));
  return (int)divide_up(rounds, divide_up(rounds, PROJECT_MAX_WARPS));
}

static int64_t project_blocks(const gather_problem *p, const tile_config *tile) {
  bool paired = p->project.up.rank && !p->project.gate_first;
  return divide_up(p->list.length, paired ? tile->rows / 2 : tile->rows) * divide_up(p->tokens, tile->tokens);
}

static thin_status launch_project(const kernel_job *job, const gather_problem *p) {
  const tile_config *tile = job->config;
  const project_stage *stage = &p->project;
  project_params params = {.x = matrix_of(&stage->x),
                           .y = matrix_of(&stage->y),
                           .weight = matrix_of(&stage->weight),
                           .up = matrix_of(&stage->up),
                           .bias = vector_of(&stage->bias),
                           .up_bias = vector_of(&stage->up_bias),
                           .list = list_of(&p->list, p->neurons),
                           .tokens = (int)p->tokens,
                           .hidden = (int)p->hidden,
                           .activation = stage->activation,
                           .threshold = stage->threshold,
                           .gated = stage->up.rank != 0,
                           .gate_first = stage->gate_first};
  int warps = project_warps(p, tile);
  const entry_name entry = name_entry(p->dtype, "%s", tile->project_stem);
  cuda_grid grid = {.entry = entry.text,
                    .blocks = project_blocks(p, tile),
                    .threads = 32 * warps,
                    .shared_bytes = tile->method == METHOD_tiled
                                        ? TILED_SHARED_BYTES
                                        : project_shared_bytes(tile->rows, tile->tokens, warps),
                    .dependent = tile->hopper};
  return cuda_launch(job, &grid, &params);
}

/* ---- Combining ---- */

typedef struct {
  int across, split;
  int64_t blocks;
} combine_shape;

/* Memory serves wide segments best, and a second wave of blocks costs most of the first's time. So take the
 * widest segments that still give every SM work, and the largest clusters that all run at once. */
static combine_shape shape_combine(const kernel_job *job) {
  const gather_problem *p = job->problem;
  const tile_config *tile = job->config;
  const cuda_device *gpu = job->context->cuda;
  int64_t segments = divide_up(p->hidden * dtype_bytes(p->dtype), SEGMENT_BYTES);
  int64_t most_split = tile->hopper ? smaller(MAX_SPLIT, divide_up(p->list.length, 4L * STEP_ROWS)) : 1;
  bool is_tiled = tile->method == METHOD_tiled;
  for (int across = is_tiled ? TILED_OUTPUTS * 2 / SEGMENT_BYTES : COMBINE_WARPS;; across /= 2) {
    int64_t tiles = divide_up(segments, across) * divide_up(p->tokens, tile->tokens),
            split = larger(most_split, 1);
    while (split > 1 && tiles > (int64_t)gpu->cluster_slots[split] * tile->blocks_per_sm) split--;
    if (is_tiled || across <= (split > 1 ? 2 : 1) ||
        10 * tiles * split >= 7L * gpu->sm_count * tile->blocks_per_sm) {
      return (combine_shape){across, (int)split, tiles * split};
    }
  }
}

/* What memory can deliver while a thresholded product waits for x. After a long kernel, that wait is longer.
 */
static int64_t guessed_bytes(const gather_problem *p) {
  return smaller(larger(p->neurons * p->hidden / 12 * dtype_bytes(p->dtype), 4000000), 13000000);
}

static thin_status launch_combine(const kernel_job *job, const gather_problem *p, bool follows_project) {
  const tile_config *tile = job->config;
  const combine_stage *stage = &p->combine;
  combine_shape shape = shape_combine(job);
  combine_params params = {
      .x = matrix_of(&stage->x),
      .y = matrix_of(&stage->y),
      .weight = matrix_of(&stage->weight),
      .bias = vector_of(&stage->bias),
      .list = list_of(&p->list, p->neurons),
      .tokens = (int)p->tokens,
      .hidden = (int)p->hidden,
      .across = shape.across,
      .split = shape.split,
      .activation = stage->activation,
      .threshold = stage->threshold,
      .masks_x = stage->masks_x,
      .guessed_rows = (int)(guessed_bytes(p) / (shape.blocks * shape.across * SEGMENT_BYTES)),
      .follows_project = follows_project && !stage->masks_x};
  const entry_name entry = name_entry(p->dtype, "%s", tile->combine_stem);
  cuda_grid grid = {.entry = entry.text,
                    .blocks = shape.blocks,
                    .threads = COMBINE_THREADS,
                    .shared_bytes = tile->method == METHOD_tiled
                                        ? TILED_SHARED_BYTES
                                        : combine_shared_bytes(tile->tokens, dtype_bytes(p->dtype)),
                    .cluster = shape.split,
                    .dependent = tile->hopper};
  return cuda_launch(job, &grid, &params);
}

/* ---- The table of products ---- */

static const char *refuses(const kernel_job *job) {
  const gather_problem *p = job->problem;
  tile_method method = ((const tile_config *)job->config)->method;
  if (method == METHOD_strided) return NULL;
  if (method == METHOD_tiled && p->combine.masks_x) return "it takes no threshold";
  return refuses_unless_in_whole_pieces(p);
}

/* The cost model: microseconds to start, and then factors on the time. */
COST_TERMS gather_launch = 2;
/* What each token of a tile adds, by method. */
COST_TERMS gather_fma_token = 0.03, gather_mma_token = 0.015, gather_tiled_token = 0.006;
/* Each further pass over the weights, loads of single elements, and the kernels for any GPU. */
COST_TERMS gather_further_pass = 0.6, gather_strided_factor = 2, gather_sm80_factor = 1.5;

/* Each tile of tokens reads the weights again, from L2 at best, and a wider tile streams them more slowly. */
static double cost(const kernel_job *job) {
  const gather_problem *p = job->problem;
  const tile_config *tile = job->config;
  double per_token = tile->method == METHOD_mma ? gather_mma_token : gather_fma_token;
  if (tile->method == METHOD_tiled) per_token = gather_tiled_token;
  double passes =
      (1 - gather_further_pass + gather_further_pass * (double)divide_up(p->tokens, tile->tokens)) *
      (1 + per_token * tile->tokens);
  if (tile->method == METHOD_strided) passes *= gather_strided_factor;
  return (tile->hopper ? 1 : gather_sm80_factor) * (gather_launch + memory_cost(job)) * passes;
}

/* The tiled kernel copies x in whole pieces, which the caller's rows of `length` need not be. */
static bool realigns_x(const kernel_job *job) {
  return ((const tile_config *)job->config)->method == METHOD_tiled &&
         !((const gather_problem *)job->problem)->projects;
}

static size_t workspace(const kernel_job *job) {
  const gather_problem *p = job->problem;
  return realigns_x(job) ? cuda_aligned_copy_bytes(&p->combine.x) : between_stages_bytes(p);
}

static thin_status launch(const kernel_job *job) {
  gather_problem p = problem_with_workspace(job);
  thin_tensor x = p.combine.x;
  if (realigns_x(job)) TRY(cuda_align_rows(job, &x, &p.combine.x));
  bool projects = p.projects && p.list.length > 0;
  if (projects) TRY(launch_project(job, &p));
  return p.combines ? launch_combine(job, &p, projects) : THIN_OK;
}

#define DTYPES_ALL DTYPES_FLOAT
#define DTYPES_HALF DTYPES_16_BIT
#define DTYPES_SINGLE DTYPE_BIT(THIN_F32)
#define ROW(arch, types, method, tokens, r, pd, cd, ...)                                                    \
  {"sm" #arch "_gather_" #method #tokens,                                                                   \
   TARGET_SM##arch,                                                                                         \
   DTYPES_##types,                                                                                          \
   refuses,                                                                                                 \
   cost,                                                                                                    \
   workspace,                                                                                               \
   launch,                                                                                                  \
   .config =                                                                                                \
       &(const tile_config){"sm" #arch "_project_" #method #tokens, "sm" #arch "_combine_" #method #tokens, \
                            (arch) == 90, METHOD_##method, tokens, r, pd, cd, __VA_ARGS__}},

const kernel gather_gpu_products[] = {SM90_GATHER_TILES(ROW) SM80_GATHER_TILES(ROW){0}};

/* ---- Selecting ---- */

static thin_status launch_select(const kernel_job *job) {
  const select_problem *p = job->problem;
  int64_t neurons = p->scores.shape[1], room = (job->context->cuda->shared_bytes - SELECT_SCRATCH_BYTES) / 4;
  select_params params = {.scores = matrix_of(&p->scores),
                          .list = list_of(&p->list, neurons),
                          .tokens = (int)p->scores.shape[0],
                          .cached_keys = (int)smaller(neurons, room),
                          .dtype = p->scores.dtype,
                          .least_key = p->least_key,
                          .is_signed = p->is_signed};
  cuda_grid grid = {.entry = "sm80_select",
                    .blocks = 1,
                    .threads = SELECT_THREADS,
                    .shared_bytes = SELECT_SCRATCH_BYTES + 4 * params.cached_keys};
  return cuda_launch(job, &grid, &params);
}

const kernel gather_gpu_select[] = {{"sm80_select", TARGET_SM80, DTYPES_FLOAT, .launch = launch_select}, {0}};
