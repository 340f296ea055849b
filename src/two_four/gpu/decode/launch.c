/* Launching the few-token GPU kernels: decode.cuh for 16-bit weights, and stream.cuh for quantised ones. */
#include "two_four/gpu/launch.h"
#include "two_four/gpu/decode/stream_params.h"

typedef struct {
  const char *stem;
  int rows, tokens, warps, depth;
  bool dependent;
} decode_config;

static int64_t block_count(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const decode_config *config = job->config;
  return divide_up(p->rows, config->rows) * divide_up(p->tokens, config->tokens);
}

static const char *refuses(const kernel_job *job) {
  const decode_config *config = job->config;
  const linear_problem *p = job->problem;
  if (p->form == FORM_SLABS && gpu_linear_steps(p) > UINT32_MAX / SLAB_BYTES) return "the rows are too long";
  return gpu_linear_refusal(job, config->rows >= 32);
}

/* The cost models of the two kernels, in microseconds. */

/* Starting the kernel with and without dependent launch, and each wave of blocks. */
COST_TERMS decode_dependent_launch = 0.0166, decode_launch = 2.2, decode_wave = 0.855,
           stream_dependent_launch = 0.282, stream_launch = 3, stream_wave = 1.35;
/* More if the blocks leave the next kernel no room to start in. */
COST_TERMS few_token_full_launch = 0.139;
/* Blocks start wherever the previous kernel leaves room, so where two fit on an SM, the busiest gets more
 * than its share. This is how many more, for each block an SM. */
COST_TERMS decode_extra_blocks = 0.294, stream_extra_blocks = 0.795;
/* An SM's loads in one step, for each row and each token. */
COST_TERMS decode_row = 0.00123, decode_token = 0.0023, stream_row = 0.000617, stream_token = 0.00229,
           stream_int4_row = 0.000797;
/* One warp's pace: a trip to memory, and widening a row's 8-bit values in one step. */
COST_TERMS decode_latency = 0.929, stream_latency = 0.28, stream_widening_row = 0.00688;

static double crowding_cost(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const decode_config *config = job->config;
  const int64_t blocks = block_count(job), sms = job->context->cuda->sm_count;
  const double bytes = (double)gpu_linear_steps(p) * SLAB_BYTES_OF(p->form) * config->rows / SLAB_ROWS;
  return gpu_linear_crowding_cost((double)blocks / (double)sms, (double)divide_up(blocks, sms) * bytes,
                                  divide_up(p->tokens, config->tokens));
}

static double full_launch_cost(const kernel_job *job) {
  const decode_config *config = job->config;
  return block_count(job) * config->warps > INT64_C(8) * job->context->cuda->sm_count ? few_token_full_launch
                                                                                      : 0;
}

static double busiest_sm_blocks(const kernel_job *job, double extra) {
  const double blocks = (double)block_count(job) / job->context->cuda->sm_count;
  return ceil(blocks) + extra * fmin(blocks, 1);
}

static double decode_cost(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const decode_config *config = job->config;
  int64_t blocks_per_sm = divide_up(block_count(job), job->context->cuda->sm_count),
          steps = gpu_linear_steps(p);
  const bool fits_twice = config->warps <= 8 && config->rows <= 32;
  double waves = (double)divide_up(blocks_per_sm, fits_twice ? 2 : 1);
  double bounds[] = {
      gpu_linear_memory_cost(job),
      crowding_cost(job),
      /* An SM's loads: those of x are the slow ones, at 16 bytes a token. */
      busiest_sm_blocks(job, fits_twice && config->dependent ? decode_extra_blocks : 0) * (double)steps *
          (decode_row * config->rows + decode_token * (double)smaller(p->tokens, config->tokens)),
      /* A trip to memory for each refill of the registers. */
      waves * (double)divide_up(steps, (int64_t)config->warps * config->depth) * decode_latency,
  };
  return (config->dependent ? decode_dependent_launch : decode_launch) + full_launch_cost(job) +
         decode_wave * waves + longest_of(bounds, COUNT_OF(bounds));
}

static double stream_cost(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const decode_config *config = job->config;
  int64_t blocks_per_sm = divide_up(block_count(job), job->context->cuda->sm_count);
  double steps = (double)gpu_linear_steps(p), waves = (double)divide_up(blocks_per_sm, 2);
  double bounds[] = {
      gpu_linear_memory_cost(job),
      crowding_cost(job),
      busiest_sm_blocks(job, config->dependent ? stream_extra_blocks : 0) * steps *
          ((p->group_size ? stream_int4_row : stream_row) * config->rows +
           stream_token * X_TILES_OF(p->form) * (double)smaller(p->tokens, config->tokens)),
      /* One warp's pace: its trips to memory, and its widening. */
      waves * ceil(steps / config->warps) *
          (stream_latency / config->depth + stream_widening_row * X_TILES_OF(p->form) * config->rows),
  };
  return (config->dependent ? stream_dependent_launch : stream_launch) + full_launch_cost(job) +
         stream_wave * waves + longest_of(bounds, COUNT_OF(bounds));
}

static int bytes_for_a_warp(const linear_problem *p, const decode_config *config) {
  if (p->form == FORM_SLABS) return partial_bytes(config->rows, config->tokens);
  return config->depth * stream_stage_bytes(p->form, config->rows, (int)smaller(config->tokens, p->tokens));
}

static thin_status launch(const kernel_job *job) {
  const decode_config *config = job->config;
  linear_params params;
  thin_tensor x;
  TRY(gpu_linear_prepare(job, &params, &x));
  const entry_name entry = gpu_linear_entry(config->stem, job->problem);
  cuda_grid grid = {.entry = entry.text,
                    .blocks = block_count(job),
                    .threads = 32 * config->warps,
                    .shared_bytes = config->warps * bytes_for_a_warp(job->problem, config),
                    .dependent = config->dependent};
  return cuda_launch(job, &grid, &params);
}

#define SHAPE(rows, tokens, warps, depth) #rows "x" #tokens "_w" #warps "d" #depth
#define ROW(arch, family, dtypes, ...)                                                                   \
  {"sm" #arch "_" #family "_" SHAPE(__VA_ARGS__),                                                        \
   TARGET_SM##arch,                                                                                      \
   dtypes,                                                                                               \
   .refuses = refuses,                                                                                   \
   .cost = family##_cost,                                                                                \
   .workspace = gpu_linear_workspace,                                                                    \
   .launch = launch,                                                                                     \
   .config = &(const decode_config){"sm" #arch "_two_four_" #family "_" SHAPE(__VA_ARGS__), __VA_ARGS__, \
                                    (arch) == 90}},
#define SM80_ROW(...) ROW(80, decode, W16_DTYPES, __VA_ARGS__)
#define SM90_ROW(...) ROW(90, decode, W16_DTYPES, __VA_ARGS__)
#define SM80_W8_ROW(...) ROW(80, stream, W8_DTYPES, __VA_ARGS__)
#define SM90_W8_ROW(...) ROW(90, stream, W8_DTYPES, __VA_ARGS__)
#define SM80_W8A8_ROW(...) ROW(80, stream, DTYPE_BIT(THIN_I8), __VA_ARGS__)
#define SM90_W8A8_ROW(...) ROW(90, stream, DTYPE_BIT(THIN_I8), __VA_ARGS__)

const kernel two_four_decode[] = {SM90_DECODE_TILES(SM90_ROW) SM80_DECODE_TILES(SM80_ROW){0}};
const kernel two_four_decode_w8[] = {SM90_W8_STREAM_TILES(SM90_W8_ROW) SM80_W8_STREAM_TILES(SM80_W8_ROW){0}};
const kernel two_four_decode_w8a8[] = {SM90_W8A8_STREAM_TILES(SM90_W8A8_ROW)
                                           SM80_W8A8_STREAM_TILES(SM80_W8A8_ROW){0}};
const kernel two_four_decode_w4[] = {SM90_W4_STREAM_TILES(SM90_W8_ROW) SM80_W4_STREAM_TILES(SM80_W8_ROW){0}};
