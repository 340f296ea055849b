// The scheduler of a grouped product, in which each expert multiplies its own run of tokens.
//
//   tokens    | expert 0        | expert 2  | expert 3                | nobody's |
//   tiles     |  0  |  1  |  2  |  3  |  4  |  5   |  6   |  7   | 8  |
//
// Tiles are numbered expert by expert, in bands within each, and blocks take them in turn. An expert's tiles
// are about equally wide, so that those which share its weights keep pace. Only the device knows where the
// runs end, so one warp first lists its block's tiles in shared memory. After that, a tile costs one load,
// and an expert without tokens costs nothing.
#pragma once

#include "cuda/parts/grouped_schedule.h"
#include "cuda/parts/scheduler.cuh"
#include "cuda/parts/warp_scan.cuh"

// The list's header.
struct alignas(8) grouped_totals {
  int tiles;   // of this block
  int tokens;  // that have an expert
};

template <int ROWS, int TOKENS, bool IS_DEPENDENT>
struct grouped_scheduler {
  static constexpr int HELD = 4;  // experts for each lane at a time
  struct alignas(LISTED_TILE_BYTES) listed_tile {
    int row, token, tokens, expert;
  };

  const grouped_schedule &plan;
  const int all_tokens, steps;

  DEVICE shared_address list() const { return shared_base() + plan.list_at; }
  DEVICE int tiles_for(int tokens) const { return (tokens + TOKENS - 1) / TOKENS * plan.row_tiles; }

  // How many of the first `tiles` are this block's.
  DEVICE int own_among(unsigned tiles) const {
    return int((tiles + grid_blocks() - 1 - block_index()) / grid_blocks());
  }

  DEVICE void list_expert(int expert, int begin, int end, int first_tile) const {
    const int token_tiles = (end - begin + TOKENS - 1) / TOKENS;
    const int last = own_among(first_tile + token_tiles * plan.row_tiles);
    KEEP_ROLLED for (int turn = own_among(first_tile); turn < last; turn++) {
      const int tile = turn * grid_blocks() + block_index();
      const tile_place place = place_in_bands(tile - first_tile, plan.row_tiles, token_tiles, plan.band);
      const int width = even_width(end - begin, token_tiles), token = begin + place.column * width;
      store_shared(list() + (1 + turn) * LISTED_TILE_BYTES,
                   listed_tile{place.row * ROWS, token, end - token < width ? end - token : width, expert});
    }
  }

  // An offset counts as at least the one before and at most all tokens, so bad ones reach nothing foreign.
  DEVICE void list_tiles() const {
    prefix tokens = {}, tiles = {};
    KEEP_ROLLED for (int round = 0; round < plan.experts; round += HELD * WARP) {
      const int first = round + thread_index() * HELD;
      int ends[HELD + 1] = {};
      UNROLL for (int at = 0; at < HELD; at++) {
        const int end =
            first + at < plan.experts ? load_global(plan.offsets + (first + at) * plan.offsets_stride) : 0;
        ends[at + 1] = end < ends[at] ? ends[at] : end < all_tokens ? end : all_tokens;
      }
      tokens = max_over_warp(tokens.total, ends[HELD]);
      int count = 0;
      UNROLL for (int &end : ends) end = end > tokens.before ? end : tokens.before;
      UNROLL for (int at = 0; at < HELD; at++) count += tiles_for(ends[at + 1] - ends[at]);
      tiles = sum_over_warp(tiles.total, count);
      UNROLL for (int at = 0; at < HELD; at++) {
        if (ends[at + 1] > ends[at]) list_expert(first + at, ends[at], ends[at + 1], tiles.before);
        tiles.before += tiles_for(ends[at + 1] - ends[at]);
      }
    }
    if (thread_index() == 0) store_shared(list(), grouped_totals{own_among(tiles.total), tokens.total});
  }

  // Every thread of the block calls this first. The previous kernel may have written the offsets, so not even
  // weights are fetched before it has ended.
  DEVICE void start() const {
    if (thread_index() < WARP) {
      if constexpr (IS_DEPENDENT) wait_for_previous_kernel();
      list_tiles();
    }
    sync_block();
  }

  template <class Visit>
  DEVICE void for_each_tile(Visit visit) const {
    const shared_address last = list() + load_shared<grouped_totals>(list()).tiles * LISTED_TILE_BYTES;
    KEEP_ROLLED for (shared_address at = list(); at < last;) {
      const listed_tile tile = load_shared<listed_tile>(at += LISTED_TILE_BYTES);
      visit(work_tile{tile.row, tile.token, tile.tokens, 0, steps, 0, tile.expert});
    }
  }
};
