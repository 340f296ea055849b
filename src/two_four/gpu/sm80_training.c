/* Launching the kernels of sm80_training.cu, which serve Hopper too. */
#include "core/dtype.h"
#include "core/status.h"
#include "core/tensor.h"
#include "cuda/host/launch.h"
#include "two_four/format/training.h"

enum { PIECE_BYTES = 16 };

static entry_name instance_of(const char *stem, const training_problem *p) {
  return name_entry(p->dtype, "%s%s", stem, p->matrix.dtype == THIN_F32 ? "_f32" : "");
}

static thin_status launch_packing(const kernel_job *job) {
  training_problem p = *(const training_problem *)job->problem;
  const entry_name entry = instance_of("sm80_prune_and_pack", &p);
  p.is_aligned = rows_are_aligned(&p.matrix, PIECE_BYTES);
  cuda_grid grid = {.entry = entry.text,
                    .blocks = slabs_along(p.matrix.shape[0]) * slabs_along(p.matrix.shape[1]),
                    .threads = PACK_THREADS,
                    .shared_bytes = PACK_SHARED_BYTES};
  TRY(cuda_launch(job, &grid, &p));
  return cuda_fence(job);
}

static thin_status launch_decay(const kernel_job *job) {
  training_problem p = *(const training_problem *)job->problem;
  const entry_name entry = instance_of("sm80_decay_pruned", &p);
  p.is_aligned = rows_are_aligned(&p.matrix, PIECE_BYTES) && rows_are_aligned(&p.gradient, PIECE_BYTES);
  int64_t tiles = divide_up(p.matrix.shape[0], TILE) * divide_up(p.matrix.shape[1], TILE);
  cuda_grid grid = {.entry = entry.text, .blocks = divide_up(tiles, DECAY_THREADS), .threads = DECAY_THREADS};
  return cuda_launch(job, &grid, &p);
}

const kernel two_four_sm80_prune_and_pack[] = {
    {.name = "sm80_prune_and_pack", .target = TARGET_SM80, .dtypes = DTYPES_16_BIT, .launch = launch_packing},
    {0},
};

const kernel two_four_sm80_decay[] = {
    {.name = "sm80_decay_pruned", .target = TARGET_SM80, .dtypes = DTYPES_16_BIT, .launch = launch_decay},
    {0},
};
