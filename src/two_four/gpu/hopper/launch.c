/* Launching Hopper's wgmma kernel (kernel.cuh). */
#include "two_four/gpu/hopper/config.h"

enum { LEAST_STAGES = 4 };

static const char *refuses(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const sm90_config *config = job->config;
  if (config->splits * depth_of(job) > gpu_linear_steps(p))
    return "it splits the columns into more parts than there are stages";
  if (slots_for(job) == 0) return "its cluster does not fit this GPU";
  if (row_tiles(job) * token_tiles(job) > THIN_MAX_SIZE) return "there are too many tiles";
  return gpu_linear_refusal(job, config->rows == 256 || (config->rows == 128 && config->splits > 1));
}

thin_status sm90_map_x(const kernel_job *job, const thin_tensor *x, sm90_params *params) {
  const linear_problem *p = job->problem;
  const sm90_config *config = job->config;
  const int tail = (int)(p->tokens % config->tokens);
  if (p->tokens >= config->tokens) TRY(cuda_map_matrix(&params->x_map, x, config->tokens / config->peers));
  return tail > 0 ? cuda_map_matrix(&params->x_tail_map, x, tail) : THIN_OK;
}

static thin_status map_y(const kernel_job *job, sm90_params *params) {
  const linear_problem *p = job->problem;
  const sm90_config *config = job->config;
  if (!params->linear.y_is_aligned) return THIN_OK;
  const int rest = config->tokens % params->store_tokens;
  TRY(cuda_map_matrix(&params->y_map, &p->y, params->store_tokens));
  return rest > 0 ? cuda_map_matrix(&params->y_rest_map, &p->y, rest) : THIN_OK;
}

static int bytes_of_a_stage(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const sm90_config *config = job->config;
  return depth_of(job) * stage_bytes(p->form, config->rows, config->tokens) + STAGE_BARRIER_BYTES;
}

static int share_of(int tokens, int64_t parts) { return (int)round_up(divide_up(tokens, parts), STORE_STEP); }

/* A store buffer that takes a slab's results in one round, or a wide slab's in two, is worth more than any
 * stage past the fourth. */
static int divide_shared_memory(const kernel_job *job, int all, sm90_params *params) {
  const sm90_config *config = job->config;
  const int per_token = SM90_CONSUMERS(config->rows) * RESULT_BYTES, stage = bytes_of_a_stage(job);
  const int wanted = share_of(config->tokens, config->tokens > 128 ? 2 : 1);
  const int least = (int)smaller(LEAST_STAGES, all / stage); /* int4's widest tile has room for three */
  params->stages = (int)larger(least, (all - wanted * per_token) / stage);
  const int most = (all - params->stages * stage) / per_token / STORE_STEP * STORE_STEP;
  params->store_tokens = share_of(config->tokens, divide_up(config->tokens, most));
  return params->stages * stage + params->store_tokens * per_token;
}

/* With split-K, a consumer stores only its block's share, and has a barrier for its inbox. */
static int divide_for_splits(const kernel_job *job, int all, sm90_params *params) {
  const sm90_config *config = job->config;
  params->store_tokens = share_of(config->tokens, config->splits);
  params->shares = (int)divide_up(config->tokens, params->store_tokens);
  const int fixed =
      SM90_CONSUMERS(config->rows) * (params->store_tokens * RESULT_BYTES + INBOX_BARRIER_BYTES);
  params->stages = (all - fixed) / bytes_of_a_stage(job);
  return params->stages * bytes_of_a_stage(job) + fixed;
}

thin_status sm90_linear_prepare(const kernel_job *job, sm90_params *params, int *shared_bytes,
                                thin_tensor *x) {
  *params = (sm90_params){.schedule = sm90_schedule(job)};
  *shared_bytes =
      (params->schedule.splits > 1 ? divide_for_splits : divide_shared_memory)(job, *shared_bytes, params);
  TRY(gpu_linear_prepare(job, &params->linear, x));
  if (job->workspace && sm90_realigned_x_bytes(job) > 0) TRY(cuda_realign_rows(job, x));
  TRY(sm90_map_x(job, x, params));
  return map_y(job, params);
}

static thin_status launch(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const sm90_config *config = job->config;
  sm90_params params;
  int shared_bytes = job->context->cuda->shared_bytes;
  thin_tensor x;
  TRY(sm90_linear_prepare(job, &params, &shared_bytes, &x));
  add_divisors(&params.schedule);

  /* Adding splits overwrites the stages, so then a cluster takes only one tile. */
  const tile_schedule *plan = &params.schedule;
  const int tiles = plan->row_tiles * plan->token_tiles - plan->cut_tiles + plan->low_tiles;
  const entry_name entry = gpu_linear_entry(config->stem, p);
  cuda_grid grid = {
      .entry = entry.text,
      .blocks = (config->splits > 1 ? tiles : smaller(tiles, slots_for(job))) * cluster_of(config),
      .threads = SM90_THREADS(config->rows, config->tokens),
      .shared_bytes = shared_bytes,
      .cluster = cluster_of(config),
      .dependent = true};
  return cuda_launch(job, &grid, &params);
}

/* Each kind of weight's kernels: what their names and their entries' names hold, and whether they promote. */
#define W16_KIND "wgmma", "", W16_DTYPES, false
#define W8_KIND "wgmma", "", W8_DTYPES, false
#define W8A8_KIND "wgmma", "", W8A8_DTYPES, false
#define W4_KIND "wgmma", "", W4_DTYPES, false
#define FP8_KIND "wgmma", "", DTYPE_BIT(THIN_F8_E4M3), false
#define PROMOTED_KIND "promoted", "_promoted", DTYPE_BIT(THIN_F8_E4M3), true

#define ROW(name, entry, dtypes, promotes, suffix, rows, tokens, peers, splits)                       \
  {"sm90_" name "_" #rows "x" #tokens suffix,                                                         \
   TARGET_SM90,                                                                                       \
   dtypes,                                                                                            \
   refuses,                                                                                           \
   sm90_linear_cost,                                                                                  \
   gpu_linear_workspace,                                                                              \
   launch,                                                                                            \
   &(const sm90_config){"sm90_two_four_linear_" #rows "x" #tokens entry, rows, tokens, peers, splits, \
                        promotes, SM90_CUTS(rows, tokens) && (splits) == 1},                          \
   sm90_realigned_x_bytes},
#define ROW_OF(...) ROW(__VA_ARGS__)
#define ALONE(rows, tokens) ROW_OF(KIND, "", rows, tokens, 1, 1)
#define PAIR(rows, tokens) ROW_OF(KIND, "_pair", rows, tokens, 2, 1)
#define SPLIT(rows, tokens, splits) ROW_OF(KIND, "_split" #splits, rows, tokens, 1, splits)

// clang-format off
#define KIND W16_KIND
const kernel two_four_sm90_linear[] = {
                                    SPLIT(64, 16, 4)
    ALONE(64, 64)                   SPLIT(64, 64, 2)    SPLIT(64, 64, 3)
    ALONE(128, 16)                  SPLIT(128, 16, 2)   SPLIT(128, 16, 4)
    ALONE(128, 32)                  SPLIT(128, 32, 2)   SPLIT(128, 32, 3)
    ALONE(128, 64)                  SPLIT(128, 64, 2)   SPLIT(128, 64, 4)   SPLIT(128, 64, 8)
    ALONE(128, 96)                  SPLIT(128, 96, 2)
    ALONE(128, 128)                 SPLIT(128, 128, 2)
    ALONE(128, 176)                 SPLIT(128, 176, 2)
    ALONE(128, 256) PAIR(128, 256)
                                    SPLIT(192, 16, 2)   SPLIT(192, 16, 4)
    ALONE(192, 64)                  SPLIT(192, 64, 2)   SPLIT(192, 64, 4)
    ALONE(192, 128) PAIR(192, 128)  SPLIT(192, 128, 2)  SPLIT(192, 128, 4)
    ALONE(192, 192) PAIR(192, 192)
    ALONE(256, 64)
    ALONE(256, 128) PAIR(256, 128)
    ALONE(256, 176) PAIR(256, 176)
                    PAIR(256, 192)
    {0},
};

#undef KIND
#define KIND W8_KIND
const kernel two_four_sm90_linear_w8[] = {
                                    SPLIT(64, 32, 2)    SPLIT(64, 32, 4)
    ALONE(64, 64)                   SPLIT(64, 64, 2)
    ALONE(128, 32)                  SPLIT(128, 32, 2)   SPLIT(128, 32, 4)
    ALONE(128, 64)                  SPLIT(128, 64, 2)
    ALONE(128, 96)
    ALONE(128, 128)                 SPLIT(128, 128, 2)
    ALONE(128, 176) PAIR(128, 176)
    ALONE(128, 256) PAIR(128, 256)
    ALONE(192, 16)                  SPLIT(192, 16, 2)   SPLIT(192, 16, 4)
    ALONE(192, 64)                  SPLIT(192, 64, 2)   SPLIT(192, 64, 4)
    ALONE(192, 128) PAIR(192, 128)  SPLIT(192, 128, 2)
    ALONE(256, 64)
    ALONE(256, 176) PAIR(256, 176)
    {0},
};

#undef KIND
#define KIND W4_KIND
const kernel two_four_sm90_linear_w4[] = {
    ALONE(64, 64)                   SPLIT(64, 64, 2)
    ALONE(128, 16)                  SPLIT(128, 16, 2)   SPLIT(128, 16, 4)
    ALONE(128, 32)                  SPLIT(128, 32, 2)   SPLIT(128, 32, 4)
    ALONE(128, 64)                  SPLIT(128, 64, 2)
    ALONE(128, 128)                 SPLIT(128, 128, 2)
    ALONE(128, 256) PAIR(128, 256)
    ALONE(192, 16)                  SPLIT(192, 16, 4)
    ALONE(192, 64)                  SPLIT(192, 64, 4)
    ALONE(192, 128) PAIR(192, 128)  SPLIT(192, 128, 2)
    ALONE(256, 64)
    ALONE(256, 128) PAIR(256, 128)
    {0},
};

#undef KIND
#define KIND W8A8_KIND
const kernel two_four_sm90_linear_w8a8[] = {
    ALONE(64, 32)                   SPLIT(64, 32, 2)    SPLIT(64, 32, 4)
    ALONE(64, 64)                   SPLIT(64, 64, 2)
    ALONE(128, 16)                  SPLIT(128, 16, 2)   SPLIT(128, 16, 4)
    ALONE(128, 64)                  SPLIT(128, 64, 2)   SPLIT(128, 64, 4)
    ALONE(128, 96)
    ALONE(128, 128)                 SPLIT(128, 128, 2)  SPLIT(128, 128, 4)
    ALONE(128, 256) PAIR(128, 256)
                                    SPLIT(192, 16, 4)
    ALONE(192, 128) PAIR(192, 128)  SPLIT(192, 128, 2)
    ALONE(256, 16)                  SPLIT(256, 16, 4)
    ALONE(256, 64)
    ALONE(256, 128) PAIR(256, 128)
#undef KIND
#define KIND FP8_KIND
    ALONE(256, 176) PAIR(256, 176)
#undef KIND
#define KIND PROMOTED_KIND
    ALONE(64, 16)                   SPLIT(64, 16, 2)    SPLIT(64, 16, 4)
    ALONE(128, 64)                  SPLIT(128, 64, 2)   SPLIT(128, 64, 4)
    ALONE(128, 128)                 SPLIT(128, 128, 2)
    ALONE(256, 64)
    {0},
};
// clang-format on
