/* Launching the many-token kernel for any GPU (sm80_linear.cu). */
#include "two_four/gpu/grouped/launch.h"
#include "two_four/gpu/sm80_params.h"

typedef struct {
  const char *stem;
  int rows, tokens, warp_tokens, stages;
} sm80_config;

static int64_t block_count(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const sm80_config *config = job->config;
  return divide_up(p->rows, config->rows) * most_token_tiles(p, config->tokens);
}

static const char *refuses(const kernel_job *job) {
  const sm80_config *config = job->config;
  return gpu_linear_refusal(job, config->rows > SLAB_ROWS);
}

/* Microseconds to start, and the bytes that one SM moves through its stages in a microsecond. */
COST_TERMS mma_launch = 4, mma_stage_rate = 45e3;

static double plain_cost(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const sm80_config *config = job->config;
  double per_sm = (double)(divide_up(block_count(job), job->context->cuda->sm_count) * gpu_linear_steps(p)) *
                  stage_bytes(p->form, config->rows, config->tokens);
  double bounds[] = {gpu_linear_memory_cost(job), per_sm / mma_stage_rate};
  return mma_launch + longest_of(bounds, COUNT_OF(bounds));
}

static double cost(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const sm80_config *config = job->config;
  return p->experts ? grouped_cost(job, config->rows, plain_cost) : plain_cost(job);
}

static thin_status launch(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const sm80_config *config = job->config;
  sm80_params params = {.grouped = grouped_schedule_of(p, config->rows, SM80_BAND_TOKENS / config->tokens)};
  thin_tensor x;
  TRY(gpu_linear_prepare(job, &params.linear, &x));
  int pipeline_bytes = config->stages * stage_bytes(p->form, config->rows, config->tokens);
  const entry_name entry = gpu_linear_entry(config->stem, p);
  cuda_grid grid = {.entry = entry.text,
                    .blocks = block_count(job),
                    .threads = config->rows / SLAB_ROWS * (config->tokens / config->warp_tokens) * 32,
                    .shared_bytes = (int)larger(pipeline_bytes, partial_bytes(config->rows, config->tokens))};
  return cuda_launch(job, &grid, &params);
}

#define ROW(kind, rows, tokens, ...)         \
  {"sm80_mma_" #rows "x" #tokens,            \
   TARGET_SM80,                              \
   kind##_DTYPES & ~DTYPE_BIT(THIN_F8_E4M3), \
   .refuses = refuses,                       \
   .cost = cost,                             \
   .workspace = gpu_linear_workspace,        \
   .launch = launch,                         \
   .config = &(const sm80_config){"sm80_two_four_linear_" #rows "x" #tokens, rows, tokens, __VA_ARGS__}},
#define W16_ROW(...) ROW(W16, __VA_ARGS__)
#define W8_ROW(...) ROW(W8, __VA_ARGS__)
#define W4_ROW(...) ROW(W4, __VA_ARGS__)
#define W8A8_ROW(...) ROW(W8A8, __VA_ARGS__)

const kernel two_four_sm80_linear[] = {SM80_TILES(W16_ROW){0}};
const kernel two_four_sm80_linear_w8[] = {SM80_8_BIT_TILES(W8_ROW){0}};
const kernel two_four_sm80_linear_w8a8[] = {SM80_8_BIT_TILES(W8A8_ROW){0}};
const kernel two_four_sm80_linear_w4[] = {SM80_W4_TILES(W4_ROW){0}};
