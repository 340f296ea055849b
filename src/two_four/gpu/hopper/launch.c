/* Launching Hopper's wgmma kernel (sm90_linear.cuh), and estimating its time. */
#include "two_four/gpu/launch.h"

enum { BAND_TOKENS = 2048 };

typedef struct {
  const char *entries[2];
  int rows, tokens;
  int peers, splits;
} sm90_config;

static int cluster_of(const sm90_config *config) { return config->peers * config->splits; }

static int64_t row_tiles(const linear_problem *p, const sm90_config *config) {
  return divide_up(p->rows, (int64_t)config->rows * config->peers);
}

static int64_t tile_count(const linear_problem *p, const sm90_config *config) {
  return row_tiles(p, config) * divide_up(p->tokens, config->tokens);
}

static int slots_for(const kernel_job *job) {
  return job->context->cuda->cluster_slots[cluster_of(job->config)];
}

static const char *refuses(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const sm90_config *config = job->config;
  if (config->splits > gpu_linear_steps(p))
    return "it splits the columns into more parts than there are slabs";
  if (slots_for(job) == 0) return "its cluster does not fit this GPU";
  return tile_count(p, config) > THIN_MAX_SIZE ? "there are too many tiles" : NULL;
}

/* How many times the usual a step of x takes to pass through L2. Rows that do not start on its lines of 128
 * bytes are slower, and most of all those that split its sectors of 32. */
static double straddling(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const int64_t pitch = p->x.strides[0] * dtype_bytes(p->x.dtype);
  if (p->tokens == 1 || pitch % 128 == 0) return 1;
  const bool is_copied = gpu_linear_workspace(job) > 0;
  return is_copied ? 1 : pitch % 32 == 0 ? 1.6 : 2.4;
}

/* The constants are microseconds, fitted to `thinmat-bench --suite random --kernel 'sm90_*'` on an H100 and
 * an H200. */
static double cost(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const sm90_config *config = job->config;
  int64_t tiles = tile_count(p, config);
  double steps = (double)divide_up(gpu_linear_steps(p), config->splits);
  double waves = (double)divide_up(tiles, slots_for(job));
  double full_waves = (double)(tiles * cluster_of(config)) / job->context->cuda->sm_count;
  double tokens = (double)smaller(config->tokens, p->tokens), outputs = config->rows * tokens;
  double shared_bytes = stage_bytes(p->form, config->rows, config->tokens);
  double x_bytes = tokens * X_STEP_BYTES / config->peers,
         l2_bytes = stage_bytes(p->form, config->rows, 0) + x_bytes;
  double widening_step = 0.14 + 370e-6 * config->rows + 890e-6 * config->tokens;
  double least_step = p->form == FORM_W8_SLABS ? widening_step : 0.125;

  /* Large products run at the card's power limit, so idle SMs in the last wave give some of their time back.
   */
  double powered_waves = waves > 1 ? 0.55 * waves + 0.45 * full_waves : full_waves;
  double bounds[] = {
      gpu_linear_memory_cost(job),
      waves * steps * fmax(least_step, 8.6e-6 * shared_bytes), /* one SM's pace */
      full_waves * steps * 10.4e-6 * (l2_bytes + (straddling(job) - 1) * x_bytes),
      powered_waves * steps * (13e-6 * config->rows * config->tokens + 1.2e-6 * (shared_bytes + l2_bytes)),
  };
  double tile_end = 70e-6 * outputs + (config->splits > 1 ? 0.9 + 107e-6 * outputs : 0);
  return (config->peers > 1 ? 1.45 : 1.15) + longest_of(bounds, COUNT_OF(bounds)) + waves * tile_end;
}

static thin_status map_operands(const kernel_job *job, const thin_tensor *x, sm90_params *params) {
  const linear_problem *p = job->problem;
  const sm90_config *config = job->config;
  int tail = (int)(p->tokens % config->tokens);
  if (p->tokens >= config->tokens) TRY(cuda_map_matrix(&params->x_map, x, config->tokens / config->peers));
  if (tail > 0) TRY(cuda_map_matrix(&params->x_tail_map, x, tail));
  if (params->linear.y_is_aligned)
    TRY(cuda_map_matrix(&params->y_map, &p->y, SM90_STORE_TOKENS(config->tokens)));
  return THIN_OK;
}

static thin_status launch(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const sm90_config *config = job->config;
  int store_buffers = SM90_CONSUMERS(config->rows) * 2 * STORE_BUFFER_BYTES;
  int stage = stage_bytes(p->form, config->rows, config->tokens) + STAGE_BARRIER_BYTES;
  sm90_params params = {.stages = (job->context->cuda->shared_bytes - store_buffers) / stage,
                        .peers = config->peers,
                        .splits = config->splits,
                        .row_tiles = (int)row_tiles(p, config),
                        .token_tiles = (int)divide_up(p->tokens, config->tokens),
                        .band = (int)divide_up(BAND_TOKENS, config->tokens)};
  thin_tensor x;
  TRY(gpu_linear_prepare(job, &params.linear, &x));
  TRY(map_operands(job, &x, &params));

  /* Adding splits overwrites the stages, so then a cluster takes only one tile. */
  int64_t clusters =
      config->splits > 1 ? tile_count(p, config) : smaller(tile_count(p, config), slots_for(job));
  cuda_grid grid = {.entry = gpu_linear_entry(config->entries, p),
                    .blocks = clusters * cluster_of(config),
                    .threads = SM90_THREADS(config->rows, config->tokens),
                    .shared_bytes = params.stages * stage + store_buffers,
                    .cluster = cluster_of(config),
                    .dependent = true};
  return cuda_launch(job, &grid, &params);
}

#define ROW(kind, suffix, rows, tokens, peers, splits)                                                  \
  {"sm90_wgmma_" #rows "x" #tokens suffix,                                                              \
   TARGET_SM90,                                                                                         \
   kind##_DTYPES,                                                                                       \
   refuses,                                                                                             \
   cost,                                                                                                \
   gpu_linear_workspace,                                                                                \
   launch,                                                                                              \
   &(const sm90_config){kind##_ENTRIES("sm90_two_four_linear_" #rows "x" #tokens), rows, tokens, peers, \
                        splits}},
#define ROW_OF(...) ROW(__VA_ARGS__)
#define ALONE(rows, tokens) ROW_OF(KIND, "", rows, tokens, 1, 1)
#define PAIR(rows, tokens) ROW_OF(KIND, "_pair", rows, tokens, 2, 1)
#define SPLIT(rows, tokens, splits) ROW_OF(KIND, "_split" #splits, rows, tokens, 1, splits)

// clang-format off
#define KIND W16
const kernel two_four_sm90_linear[] = {
                                    SPLIT(64, 16, 2)    SPLIT(64, 16, 4)
    ALONE(64, 64)                   SPLIT(64, 64, 2)
    ALONE(128, 16)                  SPLIT(128, 16, 2)   SPLIT(128, 16, 4)
    ALONE(128, 32)                  SPLIT(128, 32, 2)   SPLIT(128, 32, 4)
    ALONE(128, 64)                  SPLIT(128, 64, 2)   SPLIT(128, 64, 4)
    ALONE(128, 128) PAIR(128, 128)  SPLIT(128, 128, 2)  SPLIT(128, 128, 3)
    ALONE(128, 208)                 SPLIT(128, 208, 2)
                    PAIR(128, 256)  SPLIT(128, 256, 2)
    ALONE(192, 128) PAIR(192, 128)  SPLIT(192, 128, 4)
                    PAIR(192, 192)
                    PAIR(256, 192)
    {0},
};

#undef KIND
#define KIND W8
const kernel two_four_sm90_linear_w8[] = {
    ALONE(64, 16)                   SPLIT(64, 16, 2)    SPLIT(64, 16, 4)
    ALONE(128, 32)                  SPLIT(128, 32, 2)   SPLIT(128, 32, 4)
    ALONE(128, 64)                  SPLIT(128, 64, 2)   SPLIT(128, 64, 4)
    ALONE(128, 128) PAIR(128, 128)  SPLIT(128, 128, 2)  SPLIT(128, 128, 3)
                    PAIR(128, 256)  SPLIT(128, 256, 2)
                    PAIR(192, 192)
    {0},
};

#undef KIND
#define KIND W8A8
const kernel two_four_sm90_linear_w8a8[] = {
    ALONE(64, 16)                   SPLIT(64, 16, 2)    SPLIT(64, 16, 4)
    ALONE(128, 64)                  SPLIT(128, 64, 2)   SPLIT(128, 64, 4)
    ALONE(128, 128) PAIR(128, 128)  SPLIT(128, 128, 2)
                    PAIR(128, 256)  SPLIT(128, 256, 2)
                    PAIR(192, 192)
    {0},
};
// clang-format on
