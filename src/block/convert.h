/* The kernels behind pruning, packing and unpacking block weights. */
#pragma once

#include "block/block.h"
#include "block/format/convert_steps.h"

typedef enum {
  PRUNE_BLOCKS,  /* keeps the `kept` of highest norm */
  COUNT_KEPT,    /* in `from_mask`, or else in `from`; waits */
  PACK_BLOCKS,   /* writes the mask, the layout and the values */
  UNPACK_BLOCKS, /* writes the values, and copies `from_mask` if there is one */
} convert_goal;

typedef struct {
  convert_goal goal;
  block_conversion steps;
  int64_t *count;
} convert_problem;
