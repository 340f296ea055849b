/* The GPU's kernels for 2:4 inputs. Each packs the tokens, and then launches a product. */
#include "two_four/gpu/hopper/config.h"
#include "two_four/gpu/inputs/packing.h"
#include "two_four/gpu/inputs/params.h"

/* The same job, for the launch code of the linear kernels. */
static kernel_job job_of(const kernel_job *job, const linear_problem *product) {
  kernel_job made = *job;
  made.problem = product;
  return made;
}

static size_t workspace(const kernel_job *job) {
  const linear_problem product = swapped_product(job->context, job->problem);
  const kernel_job swapped = job_of(job, &product);
  return input_packing_bytes(job) + gpu_linear_workspace(&swapped);
}

/* Packs the tokens. `weight` is the one to read, as a 16-bit matrix. y and the bias are not swapped. */
static thin_status prepare(const kernel_job *job, bool on_hopper, linear_problem *product,
                           linear_params *params, thin_tensor *weight) {
  const input_problem *p = job->problem;
  TRY(pack_inputs(job, on_hopper, product));
  product->y = p->y;
  product->parts[0].bias = p->bias;
  kernel_job swapped = job_of(job, product);
  swapped.workspace = (char *)job->workspace + input_packing_bytes(job);
  return gpu_linear_prepare(&swapped, params, weight);
}

/* ---- Hopper (sm90_product.cu) ---- */

static const char *sm90_refuses(const kernel_job *job) {
  const linear_problem product = swapped_product(job->context, job->problem);
  const kernel_job swapped = job_of(job, &product);
  if (product.quantizes_x && product.columns > ROUNDING_MOST_COLUMNS)
    return "an fp8 weight has at most 57,344 columns";
  if (slots_for(job) == 0) return "its cluster does not fit this GPU";
  return row_tiles(&swapped) * token_tiles(&swapped) > THIN_MAX_SIZE ? "there are too many tiles" : NULL;
}

/* Packing takes the same time before any of them. */
static double sm90_cost(const kernel_job *job) {
  linear_problem product = swapped_product(job->context, job->problem);
  product.y = thin_matrix(NULL, product.dtype, product.tokens, product.rows);
  const kernel_job swapped = job_of(job, &product);
  return sm90_linear_cost(&swapped);
}

/* As many row tiles as fit in their share of L2, in bands of one size. Where few fit, what counts is that the
 * tiles in flight cover a square. */
static int band_of(const kernel_job *swapped) {
  enum { LEAST_BAND_TOKENS = 2048 };
  const linear_problem *product = swapped->problem;
  const sm90_config *config = swapped->config;
  const int64_t tokens = (int64_t)config->rows * config->peers, tiles = row_tiles(swapped);
  const int64_t fit =
      swapped->context->cuda->l2_bytes / 2 / units_bytes(product->form, tokens, product->columns, 0);
  return (int)divide_up(tiles, divide_up(tiles, larger(fit, LEAST_BAND_TOKENS / tokens)));
}

static thin_status sm90_launch(const kernel_job *job) {
  const sm90_config *config = job->config;
  linear_problem product;
  sm90_params params = {.store_tokens = BOXES_PER_WARP * SLAB_ROWS};
  thin_tensor weight;
  TRY(prepare(job, true, &product, &params.linear, &weight));
  const kernel_job swapped = job_of(job, &product);
  TRY(sm90_map_x(&swapped, &weight, &params));
  if (params.linear.y_is_aligned) TRY(cuda_map_matrix(&params.y_map, &product.y, QUARTER_ROWS));
  params.schedule = (tile_schedule){config->peers, 1, (int)row_tiles(&swapped), (int)token_tiles(&swapped),
                                    .band = band_of(&swapped)};
  const int stores = SM90_CONSUMERS(config->rows) * params.store_tokens * RESULT_BYTES;
  const int stage = stage_bytes(product.form, config->rows, config->tokens) + STAGE_BARRIER_BYTES;
  params.stages = (job->context->cuda->shared_bytes - stores) / stage;

  const entry_name entry = gpu_linear_entry(config->stem, &product);
  const cuda_grid grid = {
      .entry = entry.text,
      .blocks = smaller(row_tiles(&swapped) * token_tiles(&swapped), slots_for(job)) * cluster_of(config),
      .threads = SM90_THREADS(config->rows, config->tokens),
      .shared_bytes = params.stages * stage + stores,
      .cluster = cluster_of(config),
      .dependent = true};
  return cuda_launch(job, &grid, &params);
}

/* ---- Any GPU (sm80_product.cu) ---- */

/* Hopper's kernels are always faster. */
static double sm80_cost(const kernel_job *job) {
  (void)job;
  return INFINITY;
}

static thin_status sm80_launch(const kernel_job *job) {
  linear_problem product;
  linear_params params;
  thin_tensor weight;
  TRY(prepare(job, false, &product, &params, &weight));
  const entry_name entry = gpu_linear_entry("sm80_two_four_inputs", &product);
  const cuda_grid grid = {
      .entry = entry.text,
      .blocks = divide_up(product.rows, SM80_INPUT_TILE) * divide_up(product.tokens, SM80_INPUT_TILE),
      .threads = SM80_INPUT_THREADS,
      .shared_bytes = SM80_INPUT_STAGES * stage_bytes(FORM_SLABS, SM80_INPUT_TILE, SM80_INPUT_TILE)};
  return cuda_launch(job, &grid, &params);
}

#define SM90_ROW(name, entry, dtypes, tokens, outputs, peers, promotes)                              \
  {                                                                                                  \
    name, TARGET_SM90, dtypes, sm90_refuses, sm90_cost, workspace, sm90_launch,                      \
        .config = &(const sm90_config) {                                                             \
      "sm90_two_four_inputs_" #tokens "x" #outputs entry, tokens, outputs, peers, 1, promotes, false \
    }                                                                                                \
  }

/* The blocks of a pair share their rows of the weight. */
#define TILE(dtypes, tokens, outputs, suffix, peers) \
  SM90_ROW("sm90_inputs_" #tokens "x" #outputs suffix, "", dtypes, tokens, outputs, peers, false)
#define PROMOTED(tokens, outputs, suffix, peers)                                                          \
  SM90_ROW("sm90_promoted_inputs_" #tokens "x" #outputs suffix, "_promoted", FP8, tokens, outputs, peers, \
           true)

enum { FP8 = DTYPE_BIT(THIN_F8_E4M3), ALL_TYPES = DTYPES_16_BIT | FP8 };

const kernel two_four_gpu_inputs[] = {
    TILE(DTYPES_16_BIT, 128, 64, "", 1),
    TILE(ALL_TYPES, 128, 128, "", 1),
    TILE(ALL_TYPES, 128, 256, "", 1),
    TILE(ALL_TYPES, 128, 256, "_pair", 2),
    TILE(ALL_TYPES, 256, 176, "_pair", 2),
    PROMOTED(128, 128, "", 1),
    PROMOTED(128, 128, "_pair", 2),
    {"sm80_inputs_128x128", TARGET_SM80, DTYPES_16_BIT, .cost = sm80_cost, .workspace = workspace,
     .launch = sm80_launch},
    {0},
};
