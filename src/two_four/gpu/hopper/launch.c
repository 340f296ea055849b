/* Launching Hopper's wgmma kernel (kernel.cuh), and estimating its time. */
#include "two_four/gpu/launch.h"
#include "two_four/gpu/hopper/params.h"

enum { BAND_TOKENS = 2048, LEAST_STORE_TOKENS = 64 };

typedef struct {
  const char *stem;
  int rows, tokens;
  int row_peers, token_peers, splits;
  bool promotes;
} sm90_config;

static int peers_of(const sm90_config *config) { return config->row_peers * config->token_peers; }
static int cluster_of(const sm90_config *config) { return peers_of(config) * config->splits; }

static int depth_of(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const sm90_config *config = job->config;
  return SM90_DEPTH(p->form, config->rows, config->tokens);
}

static int slots_for(const kernel_job *job) {
  return job->context->cuda->cluster_slots[cluster_of(job->config)];
}

static int64_t row_tiles(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const sm90_config *config = job->config;
  return divide_up(p->rows, (int64_t)config->rows * config->row_peers);
}

static int64_t token_tiles(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const sm90_config *config = job->config;
  return divide_up(p->tokens, (int64_t)config->tokens * config->token_peers);
}

static const char *refuses(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const sm90_config *config = job->config;
  if (config->splits * depth_of(job) > gpu_linear_steps(p))
    return "it splits the columns into more parts than there are stages";
  if (slots_for(job) == 0) return "its cluster does not fit this GPU";
  if (row_tiles(job) * token_tiles(job) > THIN_MAX_SIZE) return "there are too many tiles";
  return gpu_linear_refusal(job, config->rows == 256 || (config->rows == 128 && config->splits > 1));
}

/* The cost model, in microseconds unless a name says otherwise. A step is one slab along K. */

/* Starting the kernel, with single blocks or with pairs. */
COST_TERMS wgmma_launch = 1.15, wgmma_pair_launch = 1.45;
/* One SM's pace: the shortest step, and each byte of its stage. */
COST_TERMS wgmma_least_step = 0.125, wgmma_stage_byte = 8.6e-6;
/* A step that widens 8-bit values: its fixed part, and each row and token of the tile. */
COST_TERMS widening_step = 0.14, widening_row = 370e-6, widening_token = 890e-6;
/* Each byte from L2, and how many times that x takes if its rows straddle cache lines, or also sectors. */
COST_TERMS wgmma_l2_byte = 10.4e-6, straddled_line_factor = 1.6, straddled_sector_factor = 2.4;
/* At the power limit: each output of a step, each byte that it moves, and the share of idle SMs' time that
 * the others win back. */
COST_TERMS powered_output = 13e-6, powered_byte = 1.2e-6, powered_idle_share = 0.45;
/* The epilogue: each output, and with split-K also the reduction's fixed part and its outputs. */
COST_TERMS epilogue_output = 70e-6, reduction_start = 0.9, reduction_output = 107e-6;

/* How many times as long a step takes if its sums are promoted. */
COST_TERMS promoted_factor = 1.2;

/* How many times the usual a step of x takes to pass through L2. Rows that do not start on its lines of 128
 * bytes are slower, and most of all those that split its sectors of 32. */
static double straddling(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const int64_t pitch = p->x.strides[0] * dtype_bytes(p->x.dtype);
  if (p->tokens == 1 || pitch % 128 == 0) return 1;
  const bool is_copied = gpu_linear_workspace(job) > 0;
  return is_copied ? 1 : pitch % 32 == 0 ? straddled_line_factor : straddled_sector_factor;
}

/* The longest of four bounds, plus what cannot overlap them: the launch, and each tile's epilogue. */
static double cost(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const sm90_config *config = job->config;
  if (p->leans && !config->promotes) return INFINITY;
  int64_t tiles = row_tiles(job) * token_tiles(job);
  double steps =
      (double)divide_up(gpu_linear_steps(p), config->splits) * (config->promotes ? promoted_factor : 1);
  double waves = (double)divide_up(tiles, slots_for(job));
  double full_waves = (double)(tiles * cluster_of(config)) / job->context->cuda->sm_count;
  double tokens = (double)smaller(config->tokens, p->tokens), outputs = config->rows * tokens;
  double shared_bytes = stage_bytes(p->form, config->rows, config->tokens);
  double x_bytes = tokens * X_STEP_BYTES / config->row_peers,
         l2_bytes = stage_bytes(p->form, config->rows, 0) + x_bytes;
  double widened = widening_step + widening_row * config->rows + widening_token * config->tokens;
  double least_step = p->form == FORM_W8_SLABS ? widened : wgmma_least_step;

  /* Large products run at the card's power limit, so idle SMs in the last wave give some of their time back.
   */
  double powered_waves =
      waves > 1 ? (1 - powered_idle_share) * waves + powered_idle_share * full_waves : full_waves;
  double bounds[] = {
      gpu_linear_memory_cost(job),
      waves * steps * fmax(least_step, wgmma_stage_byte * shared_bytes),
      full_waves * steps * wgmma_l2_byte * (l2_bytes + (straddling(job) - 1) * x_bytes),
      powered_waves * steps *
          (powered_output * config->rows * config->tokens + powered_byte * (shared_bytes + l2_bytes)),
  };
  double epilogue =
      epilogue_output * outputs + (config->splits > 1 ? reduction_start + reduction_output * outputs : 0);
  return (peers_of(config) > 1 ? wgmma_pair_launch : wgmma_launch) + longest_of(bounds, COUNT_OF(bounds)) +
         waves * epilogue;
}

static thin_status map_operands(const kernel_job *job, const thin_tensor *x, sm90_params *params) {
  const linear_problem *p = job->problem;
  const sm90_config *config = job->config;
  int tail = (int)(p->tokens % config->tokens);
  if (p->tokens >= config->tokens)
    TRY(cuda_map_matrix(&params->x_map, x, config->tokens / config->row_peers));
  if (tail > 0) TRY(cuda_map_matrix(&params->x_tail_map, x, tail));
  if (!params->linear.y_is_aligned || config->splits > 1) return THIN_OK;
  const int rest = config->tokens % params->store_tokens;
  TRY(cuda_map_matrix(&params->y_map, &p->y, params->store_tokens));
  return rest > 0 ? cuda_map_matrix(&params->y_rest_map, &p->y, rest) : THIN_OK;
}

/* Gives the stages all the shared memory that they can use, and the store buffers the rest. */
static int divide_shared_memory(const kernel_job *job, sm90_params *params) {
  const linear_problem *p = job->problem;
  const sm90_config *config = job->config;
  const int all = job->context->cuda->shared_bytes, per_token = SM90_CONSUMERS(config->rows) * RESULT_BYTES;
  const int stage = depth_of(job) * stage_bytes(p->form, config->rows, config->tokens) + STAGE_BARRIER_BYTES;
  const int least = config->splits > 1 ? 0 : (int)smaller(config->tokens, LEAST_STORE_TOKENS);
  params->stages = (all - least * per_token) / stage;
  if (least > 0) {
    const int most = (all - params->stages * stage) / per_token / STORE_STEP * STORE_STEP;
    params->store_tokens =
        (int)round_up(divide_up(config->tokens, divide_up(config->tokens, most)), STORE_STEP);
  }
  return params->stages * stage + params->store_tokens * per_token;
}

static thin_status launch(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const sm90_config *config = job->config;
  sm90_params params = {
      .schedule = {config->row_peers, config->token_peers, config->splits, (int)row_tiles(job),
                   (int)token_tiles(job),
                   (int)divide_up(BAND_TOKENS, (int64_t)config->tokens * config->token_peers)}};
  const int shared_bytes = divide_shared_memory(job, &params);
  thin_tensor x;
  TRY(gpu_linear_prepare(job, &params.linear, &x));
  TRY(map_operands(job, &x, &params));

  /* Adding splits overwrites the stages, so then a cluster takes only one tile. */
  const int64_t tiles = (int64_t)params.schedule.row_tiles * params.schedule.token_tiles;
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
#define PROMOTED_KIND "promoted", "_promoted", DTYPE_BIT(THIN_F8_E4M3), true

#define ROW(name, entry, dtypes, promotes, suffix, rows, tokens, ...)                               \
  {"sm90_" name "_" #rows "x" #tokens suffix,                                                       \
   TARGET_SM90,                                                                                     \
   dtypes,                                                                                          \
   refuses,                                                                                         \
   cost,                                                                                            \
   gpu_linear_workspace,                                                                            \
   launch,                                                                                          \
   &(const sm90_config){"sm90_two_four_linear_" #rows "x" #tokens entry, rows, tokens, __VA_ARGS__, \
                        promotes}},
#define ROW_OF(...) ROW(__VA_ARGS__)
#define ALONE(rows, tokens) ROW_OF(KIND, "", rows, tokens, 1, 1, 1)
#define PAIR(rows, tokens) ROW_OF(KIND, "_pair", rows, tokens, 2, 1, 1)
#define QUAD(rows, tokens) ROW_OF(KIND, "_quad", rows, tokens, 2, 2, 1)
#define SPLIT(rows, tokens, splits) ROW_OF(KIND, "_split" #splits, rows, tokens, 1, 1, splits)
#define PAIR_SPLIT(rows, tokens) ROW_OF(KIND, "_pair_split2", rows, tokens, 2, 1, 2)

// clang-format off
#define KIND W16_KIND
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
    ALONE(256, 64)
                    PAIR(256, 192)
    {0},
};

#undef KIND
#define KIND W8_KIND
const kernel two_four_sm90_linear_w8[] = {
    ALONE(64, 16)                   SPLIT(64, 16, 2)    SPLIT(64, 16, 4)
    ALONE(128, 32)                  SPLIT(128, 32, 2)   SPLIT(128, 32, 4)
    ALONE(128, 64)                  SPLIT(128, 64, 2)   SPLIT(128, 64, 4)
    ALONE(128, 128) PAIR(128, 128)  SPLIT(128, 128, 2)  SPLIT(128, 128, 3)
                    PAIR(128, 256)  SPLIT(128, 256, 2)
                    PAIR(192, 192)
                    PAIR(256, 128)
    {0},
};

#undef KIND
#define KIND W8A8_KIND
const kernel two_four_sm90_linear_w8a8[] = {
    ALONE(64, 16)                   SPLIT(64, 16, 2)    SPLIT(64, 16, 4)
    ALONE(128, 64)                  SPLIT(128, 64, 2)   SPLIT(128, 64, 4)
    ALONE(128, 128) PAIR(128, 128)  SPLIT(128, 128, 2)
                    PAIR(128, 256)  SPLIT(128, 256, 2)
                    PAIR(192, 192)
    ALONE(256, 64)
                    PAIR(256, 160)
#undef KIND
#define KIND PROMOTED_KIND
    ALONE(64, 16)                   SPLIT(64, 16, 2)    SPLIT(64, 16, 4)
    ALONE(128, 64)                  SPLIT(128, 64, 2)   SPLIT(128, 64, 4)
    ALONE(128, 128) PAIR(128, 128)  SPLIT(128, 128, 2)
    ALONE(256, 64)
    {0},
};
// clang-format on
