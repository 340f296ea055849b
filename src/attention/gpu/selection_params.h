/* The sizes that the GPU's selection kernels agree on with the host. */
#pragma once

#include "attention/format/selection.h"

enum {
  STREAM_QUERIES = 64, /* of a block, whose warps have 16 each */
  SPAN_KEYS = 1024,    /* that a block of sample queries attends to */
  POOL_THREADS = 128,
};

/* A step streams this many keys, and as many values if it needs them, into one of two stages. */
#define STREAM_KEYS(size) ((size) > 128 ? 32 : 64)
#define STREAM_BYTES(size, operands) (2 * (operands)*STREAM_KEYS(size) * 2 * ((size) + 8))
