/* Small kernels that each exercise a few PTX wrappers (test_wrappers.c). */
#pragma once

#include "cuda/ptx/tensor_map.h"

enum { PROBE_WIDTH = 32, PROBE_SHARED_BYTES = 16384 };

typedef enum {
  MISUSE_DEADLOCK,
  MISUSE_MISALIGNED_SHARED,
  MISUSE_SHARED_OVERRUN,
  MISUSE_GLOBAL_OVERRUN,
  MISUSE_BAD_METADATA,
  MISUSE_EARLY_READ,
  MISUSE_UNPUBLISHED_WRITE,
  MISUSE_UNFINISHED_STORE,
  MISUSE_EXITED_BLOCK,
  MISUSE_MISSING_WAITS,
  MISUSE_RACE,
} misuse;

typedef struct {
  tensor_map in_map, out_map;
  const uint32_t *in;
  uint32_t *out;
  int variant;
} probe_params;

/* Bits of `variant` for the tensor-core probes. */
enum { PRODUCT_BF16 = 1, PRODUCT_SPARSE = 2, PRODUCT_SELECTOR = 4 };
