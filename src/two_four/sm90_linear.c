/* Launching Hopper's wgmma kernel (sm90_linear.cuh), and estimating its time. */
#include <math.h>

#include "two_four/gpu_linear.h"

enum { MAX_STAGES = 32, BAND_TOKENS = 2048, RESERVED_SHARED_BYTES = 1024 };

typedef struct {
  const char *entries[2];
  int rows, tokens, consumers;
  int row_peers, token_peers, splits;
  int blocks_per_sm;
} sm90_config;

static int cluster_of(const sm90_config *config) {
  return config->row_peers * config->token_peers * config->splits;
}

static int64_t row_tiles(const linear_problem *p, const sm90_config *config) {
  return divide_up(p->rows, (int64_t)config->rows * config->row_peers);
}

static int64_t token_tiles(const linear_problem *p, const sm90_config *config) {
  return divide_up(p->tokens, (int64_t)config->tokens * config->token_peers);
}

static const char *refuses(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const sm90_config *config = job->config;
  if (config->splits > slabs_along(p->columns))
    return "it splits the columns into more parts than there are slabs";
  if (job->context->cuda->cluster_slots[cluster_of(config)] == 0) return "its cluster does not fit this GPU";
  if (row_tiles(p, config) * token_tiles(p, config) > THIN_MAX_SIZE) return "there are too many tiles";
  return NULL;
}

static double cost(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const sm90_config *config = job->config;
  double waves = (double)divide_up(row_tiles(p, config) * token_tiles(p, config),
                                   job->context->cuda->cluster_slots[cluster_of(config)]);
  double steps = (double)divide_up(slabs_along(p->columns), config->splits);
  double math =
      config->rows / 64.0 * (config->tokens + 32) + stage_bytes(config->rows, config->tokens) / 128.0;
  double l2 = (config->rows * 72.0 / config->token_peers + config->tokens * 128.0 / config->row_peers) / 30;
  return 1.5 + (config->splits > 1) +
         fmax(gpu_linear_memory_cost(job), waves * steps * fmax(math, l2) / 1700) +
         waves * config->rows * config->tokens / 20e3;
}

static thin_status launch(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const sm90_config *config = job->config;
  const cuda_device *device = job->context->cuda;
  int budget = (device->shared_bytes + RESERVED_SHARED_BYTES) / config->blocks_per_sm - RESERVED_SHARED_BYTES;
  int outboxes = config->consumers * 2 * OUTBOX_BYTES;
  int stage = stage_bytes(config->rows, config->tokens) + STAGE_BARRIER_BYTES;
  sm90_params params = {.stages = (int)smaller((budget - outboxes) / stage, MAX_STAGES),
                        .row_peers = config->row_peers,
                        .token_peers = config->token_peers,
                        .splits = config->splits,
                        .row_tiles = (int)row_tiles(p, config),
                        .token_tiles = (int)token_tiles(p, config),
                        .band = (int)larger(1, (tuning_knob[1] ? tuning_knob[1] : BAND_TOKENS) /
                                                   (config->tokens * config->token_peers))};
  thin_tensor x;
  TRY(gpu_linear_prepare(job, &params.linear, &x));
  params.linear.prefetch_steps = tuning_knob[0];
  TRY(cuda_map_matrix(&params.x_map, &x, config->tokens / config->row_peers));
  if (params.linear.y_is_aligned)
    TRY(cuda_map_matrix(&params.y_map, &p->y, SM90_STORE_TOKENS(config->tokens)));

  /* Adding splits overwrites the stages, so then a cluster takes only one tile. */
  int64_t clusters = (int64_t)params.row_tiles * params.token_tiles;
  if (config->splits == 1)
    clusters = smaller(clusters, (int64_t)device->cluster_slots[cluster_of(config)] * config->blocks_per_sm);
  cuda_grid grid = {.entry = entry_for(config->entries, p->dtype),
                    .blocks = clusters * cluster_of(config),
                    .threads = SM90_THREADS(config->rows, config->tokens, config->consumers),
                    .shared_bytes = params.stages * stage + outboxes,
                    .cluster = cluster_of(config),
                    .dependent = true};
  return cuda_launch(job, &grid, &params);
}

#define ROW(rows, tokens, consumers, rp, tp, splits, per_sm)                                                \
  {"sm90_wgmma_" #rows "x" #tokens "_c" #rp "x" #tp "split" #splits "b" #per_sm,                            \
   TARGET_SM90,                                                                                             \
   DTYPES_16_BIT,                                                                                           \
   refuses,                                                                                                 \
   cost,                                                                                                    \
   gpu_linear_workspace,                                                                                    \
   launch,                                                                                                  \
   &(const sm90_config){ENTRIES_16_BIT("sm90_two_four_linear_" #rows "x" #tokens), rows, tokens, consumers, \
                        rp, tp, splits, per_sm}},
#define SMALL(...) ROW(__VA_ARGS__, 1) ROW(__VA_ARGS__, 2)
#define NARROW(...) SMALL(__VA_ARGS__, 1, 1, 1) SMALL(__VA_ARGS__, 1, 1, 2) SMALL(__VA_ARGS__, 1, 1, 4)
#define WIDE(...) ROW(__VA_ARGS__, 2, 1, 1, 1) ROW(__VA_ARGS__, 2, 2, 1, 1)

const kernel two_four_sm90_linear[] = {
    NARROW(64, 16, 1) SMALL(64, 16, 1, 1, 1, 8) NARROW(64, 32, 1) SMALL(64, 32, 1, 1, 1, 8) NARROW(64, 64, 1)
        SMALL(64, 64, 1, 2, 1, 1) NARROW(64, 128, 1) SMALL(64, 128, 1, 2, 1, 1) SMALL(64, 128, 1, 2, 1, 2)
            NARROW(128, 16, 2) NARROW(128, 32, 2) NARROW(128, 64, 2) SMALL(128, 64, 2, 1, 1, 3)
                NARROW(128, 128, 2) SMALL(128, 128, 2, 2, 1, 1) SMALL(128, 128, 2, 2, 1, 2)
                    ROW(128, 192, 2, 2, 1, 1, 1) WIDE(128, 256, 2) ROW(128, 256, 2, 4, 1, 1, 1)
                        ROW(128, 256, 2, 1, 1, 2, 1) ROW(128, 256, 2, 2, 1, 2, 1) ROW(192, 128, 3, 2, 1, 1, 1)
                            ROW(192, 128, 3, 1, 1, 2, 1) ROW(192, 128, 3, 1, 1, 4, 1) WIDE(192, 192, 3)
                                WIDE(256, 128, 2) ROW(256, 128, 2, 1, 2, 1, 1) ROW(256, 128, 2, 1, 1, 2, 1)
                                    ROW(256, 176, 2, 2, 1, 1, 1) WIDE(256, 192, 2)
                                        ROW(256, 192, 2, 1, 2, 1, 1){0},
};
