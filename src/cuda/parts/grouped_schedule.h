/* How the host tells grouped_scheduler (grouped_scheduler.cuh) to deal out a grouped product's tiles. */
#pragma once

#include "core/common.h"

/* A block lists its tiles in shared memory, after a header of the same size. */
enum { LISTED_TILE_BYTES = 16 };

typedef struct {
  const int32_t *offsets; /* where each expert's tokens end */
  int64_t offsets_stride;
  int experts;
  int row_tiles, band; /* as in tile_schedule */
  int list_at;         /* in bytes from the start of shared memory */
} grouped_schedule;

/* The tokens in each but the last of the `tiles` that share a run. It is a multiple of 16, as wgmma's are. */
HOST_DEVICE int even_width(int tokens, int tiles) { return ((tokens - 1) / (16 * tiles) + 1) * 16; }
