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
          steps = gpu_linear_steps(p);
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
  cuda_grid grid = {.entry = gpu_linear_entry(config->entries, job->problem),
                    .blocks = block_count(job),
                    .threads = 32 * config->warps,
                    .shared_bytes = config->warps * partial_bytes(config->rows, DECODE_PRODUCT_TOKENS(config->tokens)),
                    .dependent = config->dependent};
  return cuda_launch(job, &grid, &params);
}

#define SHAPE(rows, tokens, warps, depth) #rows "x" #tokens "_w" #warps "d" #depth
#define ROW(arch, kind, ...)                                                                               \
  {"sm" #arch "_decode_" SHAPE(__VA_ARGS__),                                                           \
   TARGET_SM##arch,                                                                                    \
   kind##_DTYPES & (arch == 90 ? ~0U : ~DTYPE_BIT(THIN_F8_E4M3)),                                                                                      \
   .cost = cost,                                                                                       \
   .workspace = gpu_linear_workspace,                                                                  \
   .launch = launch,                                                                                   \
   .config = &(const decode_config){kind##_ENTRIES("sm" #arch "_two_four_decode_" SHAPE(__VA_ARGS__)), \
                                    __VA_ARGS__, (arch) == 90}},
#define SM80_ROW(...) ROW(80, W16, __VA_ARGS__)
#define SM90_ROW(...) ROW(90, W16, __VA_ARGS__)
#define SM80_W8_ROW(...) ROW(80, W8, __VA_ARGS__)
#define SM90_W8_ROW(...) ROW(90, W8, __VA_ARGS__)
#define SM80_W8A8_ROW(...) ROW(80, W8A8, __VA_ARGS__)
#define SM90_W8A8_ROW(...) ROW(90, W8A8, __VA_ARGS__)

const kernel two_four_decode[] = {SM90_DECODE_TILES(SM90_ROW) SM80_DECODE_TILES(SM80_ROW){0}};
const kernel two_four_decode_w8[] = {SM90_W8_DECODE_TILES(SM90_W8_ROW) SM80_W8_DECODE_TILES(SM80_W8_ROW){0}};
const kernel two_four_decode_w8a8[] = {SM90_W8A8_DECODE_TILES(SM90_W8A8_ROW) SM80_W8A8_DECODE_TILES(SM80_W8A8_ROW){0}};
