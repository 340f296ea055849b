/* What the pruning kernels are given, on any device. */
#pragma once

#include "core/common.h"
#include "thinmat.h"

enum {
  MAX_GROUP = 64, /* a group's choice is one 64-bit mask */
  DIGIT_BITS = 8,
  DIGITS = 1 << DIGIT_BITS,
  PASSES = 64 / DIGIT_BITS,
  SWEEP_ROWS = 4, /* in a GPU block, a warp to each */
  SWEEP_THREADS = 32 * SWEEP_ROWS,
};

/* A segment's values whose keys lie below `key` are removed. Each pass of the search fixes one more digit of
 * it, until none is `left` to remove among the keys that start with those digits. */
typedef struct {
  uint64_t key;
  int64_t left;
} cutoff;

/* How a weight's values are scored, and how many go. */
typedef struct {
  thin_tensor weight;
  const float *scales; /* one for each column, or null */
  int64_t scale_stride;
  bool divides;    /* by the scales, rather than multiplying */
  int kept, group; /* `group` is zero for unstructured sparsity, which the rest is for */

  /* Values compete within a segment: one row, or the whole weight. Its chunks are counted side by side. */
  int64_t segments, segment_length, removed, chunks;
  int pass;
  cutoff *cutoffs;  /* [segments], in the workspace */
  uint32_t *counts; /* [segments, chunks, DIGITS], likewise */
} ranking;

typedef struct {
  ranking ranks;
  thin_tensor pruned;
} mask_problem;

/* A number type's finite values. Their spacing is 2^-mantissa_bits of the binade, but `least_step` at least.
 */
typedef struct {
  int mantissa_bits;
  float least_step, largest; /* zero for no rounding */
  float extra_below;         /* how much further than -largest it reaches */
} number_grid;

typedef struct {
  ranking ranks; /* its scales are the factor's diagonal */
  thin_tensor factor, errors;
  number_grid grid;
  const float *row_scales; /* or null */
  int64_t row_scale_stride;
} sweep_problem;
