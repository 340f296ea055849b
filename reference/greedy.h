/* Transposable 2:4 pruning done the obvious way, to judge the library's by. */
#pragma once

#include <math.h>

#include "core/common.h"

static inline bool outranks(double a, double b) { return isnan(a) ? !isnan(b) : fabs(a) > fabs(b); }

/* Zeroes what the greedy method drops from a row-major 4x4 tile. */
static inline void prune_tile_greedily(double tile[16]) {
  int order[16], in_row[4] = {0}, in_column[4] = {0};
  for (int cell = 0; cell < 16; cell++) {
    int place = cell;
    for (; place > 0 && outranks(tile[cell], tile[order[place - 1]]); place--)
      order[place] = order[place - 1];
    order[place] = cell;
  }
  for (int place = 0; place < 16; place++) {
    int row = order[place] / 4, column = order[place] % 4;
    if (in_row[row] < 2 && in_column[column] < 2) {
      in_row[row]++;
      in_column[column]++;
    } else {
      tile[order[place]] = 0;
    }
  }
}

/* The same for every tile of a row-major matrix. */
static inline void prune_greedily(double *matrix, int64_t rows, int64_t columns) {
  for (int64_t top = 0; top < rows; top += 4) {
    for (int64_t left = 0; left < columns; left += 4) {
      double tile[16] = {0}, *corner = matrix + top * columns + left;
      int64_t height = smaller(4, rows - top), width = smaller(4, columns - left);
      for (int64_t row = 0; row < height; row++) {
        for (int64_t at = 0; at < width; at++) tile[4 * row + at] = corner[row * columns + at];
      }
      prune_tile_greedily(tile);
      for (int64_t row = 0; row < height; row++) {
        for (int64_t at = 0; at < width; at++) corner[row * columns + at] = tile[4 * row + at];
      }
    }
  }
}
