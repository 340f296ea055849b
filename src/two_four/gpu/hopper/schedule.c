/* How Hopper's kernel deals out a product's tiles (cuda/parts/schedule.h). */
#include "two_four/gpu/hopper/config.h"

enum { BAND_TOKENS = 2048 };

/* Takes the lowest tiles that add no wave. Gate and up must stay in one tile. */
static void cut_last_wave(const kernel_job *job, tile_schedule *plan) {
  const linear_problem *p = job->problem;
  const sm90_config *config = job->config;
  const int slots = slots_for(job), last_wave = (plan->row_tiles * plan->token_tiles - 1) % slots + 1;
  const int width = last_band_of(plan), cut = (last_wave + width - 1) / width;
  if (cut > plan->row_tiles) return;
  const int rows = (int)(p->rows - (int64_t)(plan->row_tiles - cut) * config->rows * plan->peers);
  const int most = cut + (slots - last_wave) / width, unit = p->is_gated ? 2 * SLAB_ROWS : SLAB_ROWS;
  const int low_rows = (int)round_up(divide_up(rows, (int64_t)most * plan->peers), unit);
  if (low_rows >= config->rows) return;
  plan->cut_tiles = cut * width;
  plan->low_tiles = (int)divide_up(rows, (int64_t)low_rows * plan->peers) * width;
  plan->low_rows = low_rows;
}

tile_schedule sm90_schedule(const kernel_job *job) {
  const sm90_config *config = job->config;
  tile_schedule plan = {config->peers, config->splits, (int)row_tiles(job), (int)token_tiles(job),
                        .band = (int)divide_up(BAND_TOKENS, config->tokens)};
  if (!config->cuts) return plan;
  /* Bands of one width leave the last wide enough to cut. */
  plan.band = (int)divide_up(plan.token_tiles, divide_up(plan.token_tiles, plan.band));
  cut_last_wave(job, &plan);
  return plan;
}
