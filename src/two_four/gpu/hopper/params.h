/* What Hopper's wgmma kernel and its launch code share. */
#pragma once

#include "cuda/parts/schedule.h"
#include "cuda/ptx/tensor_map.h"
#include "two_four/gpu/params.h"

/* The tiles that are compiled: X(rows, tokens). */
// clang-format off
#define SM90_TILES(X) \
  X(64, 16) X(64, 64) X(128, 16) X(128, 32) X(128, 64) X(128, 96) X(128, 128) X(128, 176) X(128, 256) \
  X(192, 16) X(192, 64) X(192, 128) X(192, 192) X(256, 64) X(256, 128) X(256, 176) X(256, 192)
#define SM90_W8_TILES(X) \
  X(64, 32) X(64, 64) X(128, 32) X(128, 64) X(128, 96) X(128, 128) X(128, 176) X(128, 256) X(192, 16) \
  X(192, 64) X(192, 128) X(256, 64) X(256, 176)
#define SM90_W8A8_TILES(X) \
  X(64, 32) X(64, 64) X(128, 16) X(128, 64) X(128, 96) X(128, 128) X(128, 256) X(192, 16) X(192, 128) \
  X(256, 16) X(256, 64) X(256, 128)
#define SM90_W4_TILES(X) \
  X(64, 64) X(128, 16) X(128, 32) X(128, 64) X(128, 128) X(128, 256) X(192, 16) X(192, 64) X(192, 128) \
  X(256, 64) X(256, 128)
#define SM90_FP8_TILES(X) X(256, 176) /* ptxas cannot turn so many int32 sums to fp32 in place */
#define SM90_PROMOTED_TILES(X) X(64, 16) X(128, 64) X(128, 128) X(256, 64)
// clang-format on

enum {
  STORE_STEP = 16,              /* the tokens that one stmatrix turns */
  RESULT_BYTES = SLAB_ROWS * 2, /* one token's results for a slab */
  STAGE_BARRIER_BYTES = 16,
  INBOX_BARRIER_BYTES = 8,
  SM90_PRODUCERS = 2, /* warps */
};

/* Whether K may be split. Larger tiles have too many sums to send. */
#define SM90_CAN_SPLIT(rows, tokens) ((rows) * (tokens) <= 192 * 128)

/* Whether the last wave may have lower tiles (schedule.h). Small tiles have their choice of height instead.
 */
#define SM90_CUTS(rows, tokens) ((rows) * (tokens) >= 128 * 176)

/* Warpgroups that multiply. Each takes one slab, or two in the tallest tile. */
#define SM90_CONSUMERS(rows) ((rows) == 256 ? 2 : (rows) / SLAB_ROWS)

/* Slabs along K in a stage. In a small tile, one W8 slab is too little work to pay for a stage's barriers. */
#define SM90_DEPTH(form, rows, tokens) ((form) == FORM_W8_SLABS && (rows) < 256 && (tokens) <= 128 ? 2 : 1)

/* Whether W8 values are fetched a step ahead. In these tiles the other consumer's products are too short to
 * hide the wait for them, but wider ones lose by it. */
#define SM90_LOOKS_AHEAD(form, rows, tokens) \
  ((form) == FORM_W8_SLABS && (rows) == 128 && (tokens) >= 64 && (tokens) <= 96)

/* Large tiles need the producers' registers, and only a whole warpgroup can give them up. */
#define SM90_MOVES_REGISTERS(rows, tokens) ((rows) * (tokens) >= 128 * 256 || (tokens) > 128)
#define SM90_THREADS(rows, tokens) \
  (128 * SM90_CONSUMERS(rows) + (SM90_MOVES_REGISTERS(rows, tokens) ? 128 : 32 * SM90_PRODUCERS))

typedef struct {
  tensor_map x_map, x_tail_map; /* x in whole tiles, and in the short last one */
  tensor_map y_map, y_rest_map; /* y in whole store buffers, and in what they leave of a tile */
  linear_params linear;
  int stages;
  int store_tokens; /* in a consumer's store buffer */
  int shares;       /* of that many in a tile, with split-K */
  tile_schedule schedule;
} sm90_params;
