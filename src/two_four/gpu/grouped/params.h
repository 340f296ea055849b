/* What Hopper's grouped kernel and its launch code share. */
#pragma once

#include "cuda/parts/grouped_schedule.h"
#include "two_four/gpu/hopper/params.h"

/* The tiles that are compiled: X(rows, tokens, blocks that fit an SM). Each can hold gate and up. */
#define GROUPED_TILES(X) X(128, 32, 1) X(256, 144, 1) X(256, 192, 1)
#define GROUPED_W8_TILES(X) X(128, 32, 1) X(128, 96, 1) X(256, 176, 1)
#define GROUPED_W4_TILES(X) X(128, 16, 2) X(256, 32, 1) X(256, 128, 1)
#define GROUPED_W8A8_TILES(X) X(128, 32, 2) X(256, 144, 1)
#define GROUPED_PROMOTED_TILES(X) X(128, 128, 1)

/* A tile with few tokens takes a narrower wgmma. This gives the next width below `width`, or zero. Each is a
 * copy of the main loop and the epilogue, and with four of them ptxas serialises the widest kernel. */
// clang-format off
#define NARROWER_WIDTH(form, width) (                                                                      \
  (form) == FORM_SLABS      ? ((width) == 192 ? 176 : (width) > 96 ? 96 : 0) :                            \
  (form) == FORM_W8_SLABS   ? ((width) == 176 ? 144 : (width) == 144 ? 80 : (width) == 32 ? 16 : 0) :     \
                              ((width) == 144 ? 128 : (width) == 128 ? 80 : 0))
// clang-format on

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
