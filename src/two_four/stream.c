/* Launching the few-token GPU kernels for 8-bit weights (stream.cuh). */
#include "two_four/gpu_linear.h"
#include "two_four/stream_params.h"

typedef struct {
  const char *entries[2];
  int rows, tokens, warps, depth;
  bool dependent;
} stream_config;

static int64_t block_count(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const stream_config *config = job->config;
  return divide_up(p->rows, config->rows) * divide_up(p->tokens, config->tokens);
}

static int shared_bytes(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const stream_config *config = job->config;
  return config->warps * config->depth *
         stream_slot_bytes(p->form, config->rows, (int)smaller(config->tokens, p->tokens));
}

/* The constants are microseconds, fitted to an H100. */
static double cost(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const stream_config *config = job->config;
  /* A dependent launch takes whatever room there is, so some SMs get two blocks however few there are. */
  int64_t blocks_per_sm =
      larger(divide_up(block_count(job), job->context->cuda->sm_count), 1 + config->dependent);
  double step = 0.01 + 0.0009 * config->rows + 0.0006 * (double)smaller(p->tokens, config->tokens);
  double bounds[] = {gpu_linear_memory_cost(job), (double)(blocks_per_sm * gpu_linear_steps(p)) * step};
  double waves = (double)divide_up(blocks_per_sm, 2);
  return (config->dependent ? 1.1 : 3) + 0.5 * waves + longest_of(bounds, COUNT_OF(bounds));
}

static thin_status launch(const kernel_job *job) {
  const stream_config *config = job->config;
  linear_params params;
  thin_tensor x;
  TRY(gpu_linear_prepare(job, &params, &x));
  cuda_grid grid = {.entry = gpu_linear_entry(config->entries, job->problem),
                    .blocks = block_count(job),
                    .threads = 32 * config->warps,
                    .shared_bytes = shared_bytes(job),
                    .dependent = config->dependent};
  return cuda_launch(job, &grid, &params);
}

#define SHAPE(rows, tokens, warps, depth) #rows "x" #tokens "_w" #warps "d" #depth
#define ROW(arch, kind, dtypes, ...)                                                                   \
  {"sm" #arch "_stream_" SHAPE(__VA_ARGS__),                                                           \
   TARGET_SM##arch,                                                                                    \
   dtypes,                                                                                             \
   .cost = cost,                                                                                       \
   .workspace = gpu_linear_workspace,                                                                  \
   .launch = launch,                                                                                   \
   .config = &(const stream_config){kind##_ENTRIES("sm" #arch "_two_four_stream_" SHAPE(__VA_ARGS__)), \
                                    __VA_ARGS__, (arch) == 90}},
#define SM80_W8_ROW(...) ROW(80, W8, W8_DTYPES, __VA_ARGS__)
#define SM90_W8_ROW(...) ROW(90, W8, W8_DTYPES, __VA_ARGS__)
#define SM80_W8A8_ROW(...) ROW(80, W8A8, DTYPE_BIT(THIN_I8), __VA_ARGS__)
#define SM90_W8A8_ROW(...) ROW(90, W8A8, DTYPE_BIT(THIN_I8), __VA_ARGS__)

const kernel two_four_stream_w8[] = {SM90_W8_STREAM_TILES(SM90_W8_ROW) SM80_W8_STREAM_TILES(SM80_W8_ROW){0}};
const kernel two_four_stream_w8a8[] = {SM90_W8A8_STREAM_TILES(SM90_W8A8_ROW)
                                           SM80_W8A8_STREAM_TILES(SM80_W8A8_ROW){0}};
