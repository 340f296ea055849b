// Where a row of a product comes from, when the product has several weights. Kernels tile the rows of all
// parts as if they were one weight's. Joined parts follow one another. Gate and up take turns, so that a tile
// holds both for its outputs:
//
//   joined   |      q      |  k  |  v  |             y's column is the row
//   gated    | gate | up | gate | up | ...           a turn is one slab, or half of a smaller tile
#pragma once

#include "cuda/ptx/all.cuh"
#include "two_four/gpu/params.h"

template <int TILE_ROWS>
constexpr int TURN_ROWS = TILE_ROWS < 2 * SLAB_ROWS ? TILE_ROWS / 2 : SLAB_ROWS;

// A row of one weight, which may lie past its end: a tile that overhangs repeats the last slab and the last
// row's terms, and drops the results.
struct part_row {
  const part_params &part;
  int row, expert;

  DEVICE int clamped() const { return row < part.rows ? row : part.rows - 1; }

  // The first slab along K.
  template <class F>
  DEVICE const char *slab(const linear_params &p) const {
    return part.weight + expert * part.expert_bytes +
           int64_t(clamped() / SLAB_ROWS) * p.steps * F::packed_bytes(p);
  }
  DEVICE int quarter() const { return row % SLAB_ROWS / 16; }

  // Scales are part of the packed weight, so this may precede wait_for_previous_kernel.
  DEVICE float scale() const {
    const char *scales = (const char *)part.scale + expert * part.expert_bytes;
    return __builtin_bit_cast(float, load_weight((const uint32_t *)scales + clamped()));
  }
  DEVICE uint16_t bias() const {
    return part.bias
               ? load_global(part.bias + expert * part.expert_bias_stride + clamped() * part.bias_stride)
               : 0;
  }

  DEVICE part_row operator+(int rows) const { return {part, row + rows, expert}; }
};

template <int TILE_ROWS>
DEVICE int y_column_of(const linear_params &p, unsigned row) {
  constexpr unsigned TURN = TURN_ROWS<TILE_ROWS>;
  return int(p.is_gated ? row / (2 * TURN) * TURN + row % TURN : row);
}

template <int TILE_ROWS>
DEVICE part_row locate(const linear_params &p, int row, int expert = 0) {
  static_assert(THIN_MAX_PARTS == 3);
  const int at = p.is_gated ? int(unsigned(row) / TURN_ROWS<TILE_ROWS> % 2)
                            : (row >= p.parts[1].first_row) + (row >= p.parts[2].first_row);
  return {p.parts[at], p.is_gated ? y_column_of<TILE_ROWS>(p, row) : row - p.parts[at].first_row, expert};
}
