/* Launching the few-token GPU kernels (decode.cuh). */
#include "two_four/gpu_linear.h"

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

/* The constants are fitted to Hopper. */
static double cost(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const decode_config *config = job->config;
  int64_t blocks_per_sm = divide_up(block_count(job), job->context->cuda->sm_count),
          steps = slabs_along(p->columns);
  double waves = (double)divide_up(blocks_per_sm, config->warps > 8 || config->rows > 32 ? 1 : 2);
  double bounds[] = {
      gpu_linear_memory_cost(job),
      /* An SM's loads: those of x are the slow ones, at 16 bytes a token. */
      (double)(blocks_per_sm * steps) *
          (0.0006 * config->rows + 0.0065 * (double)smaller(p->tokens, config->tokens)),
      /* A trip to memory for each refill of the registers. */
      waves * (double)divide_up(steps, (int64_t)config->warps * config->depth) * 1.05,
  };
  return (config->dependent ? 0.4 : 2.2) + 0.6 * waves + longest_of(bounds, COUNT_OF(bounds));
}

static thin_status launch(const kernel_job *job) {
  const decode_config *config = job->config;
  linear_params params;
  thin_tensor x;
  TRY(gpu_linear_prepare(job, &params, &x));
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
