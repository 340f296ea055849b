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
  int first_step, steps;  // along K
  int peer, split;        // as in tile_schedule
};

// Clusters are persistent, and take the tiles in turn. Every warp of a block must be shown the same tiles in
// the same order, since producers and consumers meet only through the pipeline.
template <int ROWS, int TOKENS>
struct banded_scheduler {
  const tile_schedule &plan;
  const int all_steps;
  const int cluster = plan.peers * plan.splits, rank = block_index() % cluster;
  const int peer = rank % plan.peers, split = rank / plan.peers;
  const int first_step = all_steps * split / plan.splits;
  const int steps = all_steps * (split + 1) / plan.splits - first_step;

  template <class Visit>
  DEVICE void for_each_tile(Visit visit) const {
    int stride = grid_blocks() / cluster;
    for (int tile = block_index() / cluster; tile < plan.row_tiles * plan.token_tiles; tile += stride) {
      tile_place place = place_in_bands(tile, plan.row_tiles, plan.token_tiles, plan.band);
      visit(work_tile{(place.row * plan.peers + peer) * ROWS, place.column * TOKENS, first_step, steps, peer,
                      split});
    }
  }
};
