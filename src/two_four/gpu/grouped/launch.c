/* Launching Hopper's grouped kernel (kernel.cuh). */
#include "two_four/gpu/grouped/launch.h"

#include "two_four/gpu/grouped/params.h"
#include "two_four/gpu/hopper/config.h"

/* A product with more tiles than this for each block gets more blocks than run at once. */
enum { MOST_LISTED_TILES = 127 };

typedef struct {
  sm90_config plain;
  int blocks_per_sm; /* With two, one multiplies while the other stores or widens. */
} grouped_config;

static int64_t most_tiles(const kernel_job *job) {
  const sm90_config *config = job->config;
  return row_tiles(job) * most_token_tiles(job->problem, config->tokens);
}

static const char *refuses(const kernel_job *job) {
  return most_tiles(job) > THIN_MAX_SIZE ? "there are too many tiles" : NULL;
}

/* Stages keep room for a whole tile of x, and so hold fewer weights. This is what an empty tile would add. */
COST_TERMS unused_width_share = 0.1;

/* The estimate for a plain product whose tiles are as wide as this kernel would make them. */
static double narrowed_cost(const kernel_job *job) {
  const linear_problem *p = job->problem;
  sm90_config config = *(const sm90_config *)job->config;
  const int needed = even_width((int)p->tokens, (int)token_tiles(job));
  const double unused = 1 - (double)needed / config.tokens;
  while (NARROWER_WIDTH(p->form, config.tokens) >= needed)
    config.tokens = NARROWER_WIDTH(p->form, config.tokens);
  return (1 + unused_width_share * unused) *
         sm90_linear_cost(&(kernel_job){job->context, p, .config = &config});
}

/* With two blocks to an SM: what that adds at the start, and how many times as long the rest takes. */
COST_TERMS doubled_launch = 0.7, doubled_factor = 0.95, doubled_int4_launch = 2.5, doubled_int4_factor = 0.78;

static double cost(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const grouped_config *config = job->config;
  const double us = grouped_cost(job, config->plain.rows, narrowed_cost);
  if (config->blocks_per_sm == 1) return us;
  if (most_tiles(job) <= slots_for(job)) return doubled_launch + us; /* no SM needs a second block */
  return p->group_size ? doubled_int4_launch + doubled_int4_factor * us
                       : doubled_launch + doubled_factor * us;
}

static thin_status launch(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const sm90_config *config = job->config;
  const int blocks_per_sm = ((const grouped_config *)config)->blocks_per_sm;
  const int64_t tiles = most_tiles(job), slots = (int64_t)blocks_per_sm * slots_for(job);
  const int64_t blocks = smaller(tiles, slots * divide_up(tiles, slots * MOST_LISTED_TILES));
  const int list_bytes = (int)(1 + divide_up(tiles, blocks)) * LISTED_TILE_BYTES;

  /* Two consumers that share gate and up need store buffers of twice the size. */
  const bool hands_over = p->is_gated && config->rows == 2 * SLAB_ROWS;
  const int handed_bytes = hands_over ? 2 * config->tokens * RESULT_BYTES : 0;
  sm90_grouped_params params;
  int shared_bytes = cuda_shared_bytes_each(job->context->cuda, blocks_per_sm) - list_bytes - handed_bytes;
  thin_tensor x;
  TRY(sm90_linear_prepare(job, &params.plain, &shared_bytes, &x));
  if (hands_over) params.plain.store_tokens *= 2;
  params.schedule = grouped_schedule_of(p, config->rows, params.plain.schedule.band);
  params.schedule.list_at = shared_bytes + handed_bytes;
  for (int at = 0; at < short_maps_for(config->tokens, (int)p->tokens); at++)
    TRY(cuda_map_matrix(&params.short_maps[at], &x, (int)smaller(1 << at, p->tokens)));

  const entry_name entry = gpu_linear_entry(config->stem, p);
  const cuda_grid grid = {.entry = entry.text,
                          .blocks = blocks,
                          .threads = SM90_THREADS(config->rows, config->tokens),
                          .shared_bytes = params.schedule.list_at + list_bytes,
                          .dependent = true};
  return cuda_launch(job, &grid, &params);
}

#define ROW(name, entry, dtypes, promotes, suffix, rows, tokens, blocks_per_sm)                 \
  {"sm90_" name "_" #rows "x" #tokens suffix,                                                   \
   TARGET_SM90,                                                                                 \
   dtypes,                                                                                      \
   refuses,                                                                                     \
   cost,                                                                                        \
   gpu_linear_workspace,                                                                        \
   launch,                                                                                      \
   .config = &(const grouped_config){                                                           \
       {"sm90_two_four_grouped_" #rows "x" #tokens entry, rows, tokens, 1, 1, promotes, false}, \
       blocks_per_sm}},
#define ALONE(dtypes, rows, tokens) ROW("grouped", "", dtypes, false, "", rows, tokens, 1)
#define DOUBLED(dtypes, rows, tokens) ROW("grouped", "", dtypes, false, "_doubled", rows, tokens, 2)
#define PROMOTED(rows, tokens) \
  ROW("grouped_promoted", "_promoted", DTYPE_BIT(THIN_F8_E4M3), true, "", rows, tokens, 1)

// clang-format off
const kernel two_four_sm90_grouped[] = {
    ALONE(W16_DTYPES, 128, 32)
    ALONE(W16_DTYPES, 256, 144)
    ALONE(W16_DTYPES, 256, 192)
    {0},
};

const kernel two_four_sm90_grouped_w8[] = {
    ALONE(W8_DTYPES, 128, 32)
    ALONE(W8_DTYPES, 128, 96)
    ALONE(W8_DTYPES, 256, 176)
    {0},
};

const kernel two_four_sm90_grouped_w4[] = {
    ALONE(W4_DTYPES, 128, 16)     DOUBLED(W4_DTYPES, 128, 16)
    ALONE(W4_DTYPES, 256, 32)
    ALONE(W4_DTYPES, 256, 128)
    {0},
};

const kernel two_four_sm90_grouped_w8a8[] = {
    ALONE(W8A8_DTYPES, 128, 32)   DOUBLED(W8A8_DTYPES, 128, 32)
    ALONE(W8A8_DTYPES, 256, 144)
    PROMOTED(128, 128)
    {0},
};
// clang-format on
