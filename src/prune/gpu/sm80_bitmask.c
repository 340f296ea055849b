/* Launching the kernel of sm80_bitmask.cu, which serves Hopper too. */
#include "cuda/host/launch.h"
#include "prune/format/bitmask.h"

static thin_status launch(const kernel_job *job) {
  const bitmask_problem *p = job->problem;
  const cuda_grid grid = {
      .entry = p->matrix.dtype == THIN_F32 ? "sm80_apply_mask_32_bit" : "sm80_apply_mask_16_bit",
      .blocks = p->matrix.shape[0] * chunks_in_row(&p->matrix),
      .threads = MASKING_THREADS};
  return cuda_launch(job, &grid, p);
}

const kernel prune_sm80_bitmasks[] = {
    {.name = "sm80_apply_mask", .target = TARGET_SM80, .dtypes = DTYPES_FLOAT, .launch = launch},
    {0},
};
