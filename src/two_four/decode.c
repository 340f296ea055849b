/* Launching the few-token GPU kernels (decode.cuh). */
#include <math.h>

#include "two_four/gpu_linear.h"

int tuning_knob[8];

typedef struct {
  const char *entries[2];
  int rows, tokens, warps, depth;
  bool dependent;
} decode_config;

static int64_t block_count(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const decode_config *config = job->config;
  return divide_up(p->rows, config->rows) * divide_up(p->tokens, config->tokens);
}

static double cost(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const decode_config *config = job->config;
  double per_sm = (double)divide_up(block_count(job), job->context->cuda->sm_count) * (double)p->columns *
                  (1.125 * config->rows + 2.0 * (double)smaller(p->tokens, config->tokens));
  return (config->dependent ? 1.0 : 2.5) + fmax(gpu_linear_memory_cost(job), per_sm / 40e3);
}

static thin_status launch(const kernel_job *job) {
  const decode_config *config = job->config;
  linear_params params;
  thin_tensor x;
  TRY(gpu_linear_prepare(job, &params, &x));
  params.prefetch_steps = tuning_knob[0];
  cuda_grid grid = {.entry = entry_for(config->entries, x.dtype),
                    .blocks = block_count(job),
                    .threads = 32 * config->warps,
                    .shared_bytes = config->warps * partial_bytes(config->rows, config->tokens),
                    .dependent = config->dependent};
  return cuda_launch(job, &grid, &params);
}

#define SHAPE(rows, tokens, warps, depth) #rows "x" #tokens "_w" #warps "d" #depth
#define ROW(arch, ...)                                                                                 \
  {"sm" #arch "_decode_" SHAPE(__VA_ARGS__),                                                           \
   TARGET_SM##arch,                                                                                    \
   DTYPES_16_BIT,                                                                                      \
   .cost = cost,                                                                                       \
   .workspace = gpu_linear_workspace,                                                                  \
   .launch = launch,                                                                                   \
   .config = &(const decode_config){ENTRIES_16_BIT("sm" #arch "_two_four_decode_" SHAPE(__VA_ARGS__)), \
                                    __VA_ARGS__, (arch) == 90}},
#define SM80_ROW(...) ROW(80, __VA_ARGS__)
#define SM90_ROW(...) ROW(90, __VA_ARGS__)

const kernel two_four_decode[] = {SM90_DECODE_TILES(SM90_ROW) SM80_DECODE_TILES(SM80_ROW){0}};
