/* What Hopper's grouped kernel and its launch code share. */
#pragma once

#include "cuda/parts/grouped_schedule.h"
#include "two_four/gpu/hopper/params.h"

/* The tiles that are compiled: X(rows, tokens). Each can hold gate and up. */
#define GROUPED_TILES(X) X(128, 32) X(128, 128) X(256, 192)
#define GROUPED_W8_TILES(X) X(128, 32) X(128, 96) X(256, 176)
#define GROUPED_W4_TILES(X) X(128, 32) X(256, 128)
#define GROUPED_W8A8_TILES(X) X(128, 32) X(256, 128)
#define GROUPED_FP8_TILES(X) X(256, 176)
#define GROUPED_PROMOTED_TILES(X) X(128, 128)

enum { SHORT_MAPS = 8 };

typedef struct {
  sm90_params plain;
  tensor_map short_maps[SHORT_MAPS]; /* x in boxes of 1, 2, 4 and so on tokens, or of all that it has */
  grouped_schedule schedule;
} sm90_grouped_params;

/* How many of them a kernel uses: enough for half a tile, and for all tokens. */
HOST_DEVICE int short_maps_for(int tile_tokens, int all_tokens) {
  int count = 1;
  while (1 << (count - 1) < tile_tokens / 2 && 1 << (count - 1) < all_tokens) count++;
  return count;
}
