/* The cost model of Hopper's kernel, in microseconds unless a name says otherwise. A step is one slab along
 * K, or half of a W4 slab, which takes about as many instructions to widen as a W8 slab. */
#include "two_four/gpu/hopper/config.h"

/* Starting the kernel, with single blocks or with peers; more as the next kernel finds too few SMs free to
 * start on; and each further wave of splits, whose blocks are not persistent. */
COST_TERMS wgmma_launch = 1.51, wgmma_peer_launch = 2.24, wgmma_full_launch = 0.344, split_wave = 1.59;
/* More for a gated product. In a model it follows a norm, which does not let it start early. */
COST_TERMS gated_launch = 2;
/* One SM's pace in a step: the least, each byte that it takes in, and the products of each slab and output.
 */
COST_TERMS wgmma_least_step = 0.104, wgmma_stage_byte = 5.18e-06, wgmma_slab = 0.0278,
           wgmma_output = 1.05e-05;
/* Widening values: each stage, and in a step each row and token of the tile. */
COST_TERMS widening_stage = 0.014, widening_row = 0.000746, widening_token = 0.00072;
/* How many times as long a step takes if a consumer widens two slabs, and so waits in the middle; or if it
 * looks ahead. */
COST_TERMS two_slab_widening_factor = 1.13, look_ahead_factor = 0.963;
/* Each byte of weights and of x from L2, and how many times that x takes if its rows straddle cache lines, or
 * also sectors. The SM itself is slowed by a share of that. */
COST_TERMS l2_weight_byte = 12.3e-6, l2_x_byte = 7.99e-6, straddled_line_factor = 1.5,
           straddled_sector_factor = 2.5, straddled_sm_share = 0.26;
/* At the power limit: each output and each widened row of a step, each byte from L2 and into a stage, the
 * share of the time in device memory that adds to them, and the share of idle SMs' time that the others win
 * back. */
COST_TERMS powered_output = 8.92e-6, powered_widening_row = 250e-6, powered_l2_byte = 0.39e-6,
           powered_stage_byte = 2.3e-6, powered_memory_share = 0.055, powered_idle_share = 0.196;
/* Also each byte of x that is read from device memory again. */
COST_TERMS powered_spilled_byte = 0.4e-6;
/* The epilogue: each output. With split-K, also a fixed part, and each sum that a block sends. */
COST_TERMS epilogue_output = 38.6e-6, reduction_start = 0.404, reduction_output = 0.000247;
/* The share of the rows that a low tile lacks which it pays for all the same. */
COST_TERMS low_tile_share = 0.364;
/* How many times as long a step takes if its sums are promoted. */
COST_TERMS promoted_factor = 1.2;
/* Copying x to rows that start on cache lines: the launch, and each byte. */
COST_TERMS realign_launch = 0.986, realign_byte = 0.583e-6;

static int64_t x_row_bytes(const linear_problem *p) { return p->columns * dtype_bytes(p->x.dtype); }

/* How many times the usual a step of x takes to pass through L2. Rows that do not start on its lines of 128
 * bytes are slower, and most of all those that split its sectors of 32. */
static double straddling(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const int64_t pitch = p->x.strides[0] * dtype_bytes(p->x.dtype);
  if (p->tokens == 1 || pitch % 128 == 0) return 1;
  const bool is_copied = gpu_linear_workspace(job) > 0;
  return is_copied ? 1 : pitch % 32 == 0 ? straddled_line_factor : straddled_sector_factor;
}

/* If a band's x does not fit in L2, every wave down that band reads it anew. So taller tiles read less. */
static double spilled_x_bytes(const kernel_job *job, const tile_schedule *plan) {
  const linear_problem *p = job->problem;
  const sm90_config *config = job->config;
  const int64_t band = smaller(plan->band, plan->token_tiles);
  if (smaller(band * config->tokens, p->tokens) * x_row_bytes(p) <= job->context->cuda->l2_bytes) return 0;
  const double waves = (double)(band * plan->row_tiles) / slots_for(job);
  return fmax(waves - 1, 0) * (double)(p->tokens * x_row_bytes(p));
}

/* The longest of several bounds, plus what cannot overlap them: the launch, and each tile's epilogue. */
static double product_cost(const kernel_job *job, double x_factor) {
  const linear_problem *p = job->problem;
  const sm90_config *config = job->config;
  if (p->leans && !config->promotes) return INFINITY;
  const int halves = X_TILES_OF(p->form), depth = halves * depth_of(job);
  const int64_t tiles = row_tiles(job) * token_tiles(job);
  const double steps =
      (double)(depth * divide_up(halves * gpu_linear_steps(p), (int64_t)depth * config->splits)) *
      (config->promotes ? promoted_factor : 1);
  const double waves = (double)divide_up(tiles, slots_for(job));
  const double full_waves = (double)(tiles * cluster_of(config)) / job->context->cuda->sm_count;
  /* Low tiles take less time, and together read more of x. */
  const tile_schedule plan = sm90_schedule(job);
  const double row_waves =
      plan.low_tiles ? waves - (1 - low_tile_share) * (1 - (double)plan.low_rows / config->rows) : waves;
  const double x_reads = 1 + (double)(plan.low_tiles - plan.cut_tiles) / (double)tiles;
  /* Large products run at the card's power limit, so idle SMs in the last wave give some time back. */
  const double powered_waves =
      waves > 1 ? (1 - powered_idle_share) * row_waves + powered_idle_share * full_waves : full_waves;

  const double tokens = (double)smaller(config->tokens, p->tokens), area = config->rows * config->tokens;
  const double weight_bytes = (double)stage_bytes(p->form, config->rows, 0) / halves,
               x_bytes = tokens * X_STEP_BYTES;
  /* A pair does not share a short tile of x. */
  const double shared_x =
      config->peers > 1 ? floor((double)p->tokens / config->tokens) / (double)token_tiles(job) : 0;
  const double l2_x = x_reads * x_factor * x_bytes * (1 - shared_x / 2);
  const bool widens = p->form == FORM_W8_SLABS || p->form == FORM_W4_SLABS;
  const double least_step =
      widens ? widening_stage / depth + widening_row * config->rows + widening_token * config->tokens
             : wgmma_least_step;
  const double memory = gpu_linear_memory_cost(job);
  const double bounds[] = {
      memory,
      row_waves * steps * least_step,
      steps * wgmma_stage_byte *
          (row_waves * weight_bytes + waves * x_bytes * (1 + straddled_sm_share * (x_factor - 1))),
      row_waves * steps * (wgmma_output * area + (widens ? 0 : wgmma_slab * config->rows / SLAB_ROWS)),
      gpu_linear_crowding_cost(full_waves, row_waves * steps * weight_bytes, token_tiles(job)),
      full_waves * steps * (l2_weight_byte * weight_bytes + l2_x_byte * l2_x),
      powered_waves * steps *
              (powered_output * area + (widens ? powered_widening_row * config->rows : 0) +
               powered_l2_byte * (weight_bytes + l2_x) + powered_stage_byte * (weight_bytes + x_bytes)) +
          powered_memory_share * memory + powered_spilled_byte * spilled_x_bytes(job, &plan),
  };
  const double outputs = config->rows * tokens / config->splits;
  const double epilogue =
      epilogue_output * outputs +
      (config->splits > 1 ? reduction_start + reduction_output * outputs * (config->splits - 1) : 0);
  const double factor = (widens && config->rows == 256 ? two_slab_widening_factor : 1) *
                        (SM90_LOOKS_AHEAD(p->form, config->rows, config->tokens) ? look_ahead_factor : 1);
  const double steps_cost = factor * longest_of(bounds, COUNT_OF(bounds));
  const double launch = (config->peers > 1 ? wgmma_peer_launch : wgmma_launch) +
                        wgmma_full_launch * fmin(fmax(2 * full_waves - 1, 0), 1) +
                        (config->splits > 1 ? split_wave * (waves - 1) : 0) +
                        (p->is_gated ? gated_launch : 0);
  return launch + steps_cost + row_waves * epilogue;
}

typedef struct {
  double us;
  bool realigns;
} x_choice;

/* Reading x as it lies, or a copy whose rows start on cache lines, whichever is faster. */
static x_choice choose_x(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const double factor = straddling(job), as_it_lies = product_cost(job, factor);
  if (factor == 1) return (x_choice){as_it_lies, false};
  const double copied =
      realign_launch + realign_byte * (double)(p->tokens * x_row_bytes(p)) + product_cost(job, 1);
  return (x_choice){fmin(as_it_lies, copied), copied < as_it_lies};
}

double sm90_linear_cost(const kernel_job *job) { return choose_x(job).us; }

size_t sm90_realigned_x_bytes(const kernel_job *job) {
  const linear_problem *p = job->problem;
  return choose_x(job).realigns ? cuda_copy_bytes(p->tokens, x_row_bytes(p) / 2) : 0;
}
