/* What the kernels behind thin_prune_and_pack and thin_decay_pruned are given. */
#pragma once

#include "thinmat.h"
#include "two_four/format/form.h"
#include "two_four/format/transposable.h"

typedef struct {
  thin_tensor matrix;
  thin_dtype dtype; /* the matrix is rounded to this before it is ranked */
  mask_kind kind;

  char *packed, *transposed; /* packing; either may be null */

  thin_tensor gradient; /* decay */
  float strength;

  bool is_aligned; /* GPU: the rows of the matrix, and of any gradient, can be read in 16-byte pieces */
  uint32_t one;    /* GPU: for greedy_mask */
} training_problem;

/* ---- GPU: a block packs one slab, and each of its threads a patch of four tiles ---- */
enum {
  PATCH = 2 * TILE,
  PATCHES_ACROSS = SLAB_COLUMNS / PATCH,
  PACK_THREADS = PATCHES_ACROSS * PATCHES_ACROSS,
  DECAY_THREADS = 256,
};

/* Slabs are put together in shared memory. The padding spreads a warp's stores over all banks, whether its
 * patches lie along the slab or, as in the transpose, down it. */
enum {
  STAGED_CORE_BYTES = CORE_BYTES + 32,
  STAGED_ROW_GROUP_BYTES = 4 * STAGED_CORE_BYTES + 16,
  STAGED_VALUE_BYTES = PATCHES_ACROSS * STAGED_ROW_GROUP_BYTES,
  STAGED_SLAB_BYTES = STAGED_VALUE_BYTES + SLAB_BYTES - SLAB_VALUE_BYTES,
  LINE_TABLE_BYTES = 16 * 8,
  PACK_SHARED_BYTES = LINE_TABLE_BYTES + 2 * STAGED_SLAB_BYTES,
};
