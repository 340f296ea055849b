// The order in which a product's tiles are handed out.
#pragma once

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
