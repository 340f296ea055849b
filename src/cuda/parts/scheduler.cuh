// Schedulers: which block computes which tile of a product, and in what order.
#pragma once

#include "cuda/parts/schedule.h"
#include "cuda/ptx/all.cuh"

struct tile_place {
  int row, column;
};

// Walks down bands that are `band` columns wide, so that the tiles in flight together cover a compact patch
// and share their operands through L2.
DEVICE tile_place place_in_bands(int tile, int rows, int columns, int band) {
  band = band < columns ? band : columns;
  int first_column = tile / (band * rows) * band, within = tile % (band * rows);
  int width = band < columns - first_column ? band : columns - first_column;
  return {within / width, first_column + within % width};
}

// What a scheduler gives a main loop and an epilogue: a tile's corner, and this block's part in computing it.
struct work_tile {
  int row, token;
  int tokens;             // those that exist
  int first_step, steps;  // along K
  int split;
  int expert = 0;        // whose weight it is, in a stack
  int rows = INT32_MAX;  // what a low tile has of the block's
};

// Clusters are persistent, and take the tiles in turn. Every warp of a block must be shown the same tiles in
// the same order, since producers and consumers meet only through the pipeline.
template <int ROWS, int TOKENS, bool CUTS>
struct banded_scheduler {
  const tile_schedule &plan;
  const int all_tokens, all_steps;
  const int rank = remainder_of(block_index(), plan.by_cluster), split = plan.splits > 1 ? rank : 0;
  const int first_step = first_step_of(split);
  const int steps = plan.splits > 1 ? first_step_of(split + 1) - first_step : all_steps;

  DEVICE int first_step_of(int part) const { return quotient(all_steps * part, plan.by_cluster); }

  // Every thread of the block calls this first.
  DEVICE void start() const {}

  // As place_in_bands.
  DEVICE tile_place place_of(int tile) const {
    const int first_column = quotient(tile, plan.by_band_tiles) * plan.by_band.value;
    const int within = remainder_of(tile, plan.by_band_tiles);
    const divisor by_width =
        first_column + plan.by_band.value < plan.token_tiles ? plan.by_band : plan.by_last_band;
    return {quotient(within, by_width), first_column + remainder_of(within, by_width)};
  }

  template <class Visit>
  DEVICE void for_each_tile(Visit visit) const {
    const int stride = quotient(grid_blocks(), plan.by_cluster);
    const int peer = rank & (plan.peers - 1);
    const int whole_tiles = plan.row_tiles * plan.token_tiles - plan.cut_tiles;
    for (int tile = quotient(block_index(), plan.by_cluster); tile < whole_tiles + plan.low_tiles;
         tile += stride) {
      const bool is_low = CUTS && tile >= whole_tiles;
      tile_place place = place_of(is_low ? whole_tiles : tile);
      int row = (place.row * plan.peers + peer) * ROWS;
      if (is_low) {
        const int lower = quotient(tile - whole_tiles, plan.by_last_band);
        row = place.row * plan.peers * ROWS + (lower * plan.peers + peer) * plan.low_rows;
        place.column += remainder_of(tile - whole_tiles, plan.by_last_band);
      }
      const int token = place.column * TOKENS, left = all_tokens - token;
      visit(work_tile{row, token, left < TOKENS ? left : TOKENS, first_step, steps, split, 0,
                      is_low ? plan.low_rows : ROWS});
    }
  }
};
