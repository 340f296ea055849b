/* What Hopper's wgmma kernel and its launch code share. */
#pragma once

#include "cuda/parts/schedule.h"
#include "cuda/ptx/tensor_map.h"
#include "two_four/gpu/params.h"

/* The tiles that are compiled: X(rows, tokens). */
// clang-format off
#define SM90_TILES(X) \
  X(64, 16) X(64, 64) X(128, 16) X(128, 32) X(128, 64) X(128, 128) X(128, 208) X(128, 256) X(192, 128) \
  X(192, 192) X(256, 192)
#define SM90_W8_TILES(X) X(64, 16) X(128, 32) X(128, 64) X(128, 128) X(128, 256) X(192, 192)
#define SM90_W8A8_TILES(X) X(64, 16) X(128, 64) X(128, 128) X(128, 256) X(192, 192)
#define SM90_PROMOTED_TILES(X) X(64, 16) X(128, 64) X(128, 128)
// clang-format on

/* Warpgroups that multiply. Each takes one slab, or two in the tallest tile. */
#define SM90_CONSUMERS(rows) ((rows) == 256 ? 2 : (rows) / SLAB_ROWS)

/* Whether a tile's partial sums fit where its stages were. */
#define SM90_CAN_SPLIT(rows, tokens) ((rows) * (tokens) <= 128 * 256)

/* Large tiles need the producers' registers, and only a whole warpgroup can give them up. */
#define SM90_MOVES_REGISTERS(rows, tokens) ((rows) * (tokens) >= 128 * 256)
#define SM90_THREADS(rows, tokens) \
  (128 * SM90_CONSUMERS(rows) + (SM90_MOVES_REGISTERS(rows, tokens) ? 128 : 32 * SM90_PRODUCERS))

enum {
  STORE_BUFFER_BYTES = 4096, /* results wait here for TMA; each consumer has two */
  STAGE_BARRIER_BYTES = 16,
  SM90_PRODUCERS = 2, /* warps */
  SM90_MAX_SPLITS = 4,
};

/* Tokens in one store buffer. */
#define SM90_STORE_TOKENS(tokens) ((tokens) % 32 == 0 ? 32 : 16)

typedef struct {
  tensor_map x_map, x_tail_map, y_map; /* x in whole tiles, and in the short last one */
  linear_params linear;
  int stages;
  tile_schedule schedule;
} sm90_params;
