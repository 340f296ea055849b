/* Launching the kernels of sm80_prune.cu, which serve Hopper too. */
#include "core/status.h"
#include "cuda/host/launch.h"
#include "prune/format/steps.h"
#include "prune/ranking.h"

/* The host cannot know when the search has ended, so it launches every pass. The needless ones read nothing.
 */
static thin_status find_cutoffs(const kernel_job *job, ranking *ranks) {
  *ranks = ranking_in_workspace(job);
  cuda_grid count = {.entry = "sm80_count_digits",
                     .blocks = ranks->segments * ranks->chunks,
                     .threads = DIGITS,
                     .shared_bytes = DIGITS * sizeof(uint32_t)};
  cuda_grid narrow = {.entry = "sm80_narrow_cutoffs", .blocks = ranks->segments, .threads = DIGITS};
  for (; !ranks->group && ranks->pass < PASSES; ranks->pass++) {
    TRY(cuda_launch(job, &count, ranks));
    TRY(cuda_launch(job, &narrow, ranks));
  }
  return THIN_OK;
}

static thin_status launch_mask(const kernel_job *job) {
  mask_problem p = *(const mask_problem *)job->problem;
  TRY(find_cutoffs(job, &p.ranks));
  cuda_grid grid = cuda_striding_grid(job, "sm80_mask", p.pruned.shape[0] * pieces_in_row(&p.ranks));
  return cuda_launch(job, &grid, &p);
}

static thin_status launch_sweep(const kernel_job *job) {
  sweep_problem p = *(const sweep_problem *)job->problem;
  TRY(find_cutoffs(job, &p.ranks));
  cuda_grid grid = {
      .entry = "sm80_sweep", .blocks = divide_up(p.errors.shape[0], SWEEP_ROWS), .threads = SWEEP_THREADS};
  return cuda_launch(job, &grid, &p);
}

const kernel prune_sm80_masks[] = {
    {.name = "sm80_mask",
     .target = TARGET_SM80,
     .dtypes = DTYPES_FLOAT,
     .workspace = ranking_bytes,
     .launch = launch_mask},
    {0},
};

const kernel prune_sm80_sweeps[] = {
    {.name = "sm80_sweep",
     .target = TARGET_SM80,
     .dtypes = DTYPE_BIT(THIN_F32),
     .workspace = ranking_bytes,
     .launch = launch_sweep},
    {0},
};
