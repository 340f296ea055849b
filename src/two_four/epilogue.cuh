// The end that the GPU linear kernels share: bias, partial sums through shared memory, activation and the
// store.
#pragma once

#include "cuda/device/activation.cuh"
#include "cuda/device/ptx/memory.cuh"
#include "two_four/gpu_params.h"

// The bias for a lane's two rows of a 16-row fragment. It is loaded before the products, to hide its latency.
struct fragment_bias {
  uint16_t bits[2] = {0, 0};

  DEVICE void load(const linear_params &p, int first_row) {
    UNROLL for (int half = 0; half < 2; half++) {
      int row = first_row + 8 * half + thread_index() % WARP / 4;
      if (p.bias && row < p.rows) bits[half] = load_global(p.bias + row * p.bias_stride);
    }
  }

  template <class T, int COUNT>
  DEVICE void add_to(float (&sums)[COUNT]) const {
    float values[2] = {widen<T>(bits[0]), widen<T>(bits[1])};
    UNROLL for (int at = 0; at < COUNT; at++) sums[at] += values[at / 2 % 2];
  }
};

template <int ROWS>
DEVICE uint32_t partial_offset(int token, int row) {
  return partial_bytes(ROWS, token) + row * 4;
}

// Writes a warp's fragments, 16 rows by 2 * COUNT tokens, into a tile of partial sums.
template <int ROWS, int COUNT>
DEVICE void store_partials(shared_address tile, int first_token, int first_row, const float (&sums)[COUNT]) {
  int lane = thread_index() % WARP;
  shared_address corner = tile + partial_offset<ROWS>(first_token + lane % 4 * 2, first_row + lane / 4);
  UNROLL for (int at = 0; at < COUNT; at++) {
    store_shared(corner + partial_offset<ROWS>(at / 4 * 8 + at % 2, at / 2 % 2 * 8), sums[at]);
  }
}

using four_sums = packet<float, 4>;

DEVICE void accumulate(four_sums &total, const four_sums &part) {
  UNROLL for (int at = 0; at < 4; at++) total.at[at] += part.at[at];
}

template <class T>
DEVICE void store_four(const linear_params &p, int token, int row, const four_sums &values) {
  packet<uint32_t, 2> pairs = {
      {round_pair<T>(values.at[0], values.at[1]), round_pair<T>(values.at[2], values.at[3])}};
  uint16_t *to = p.y + token * p.y_token_stride + row * p.y_row_stride;
  if (p.y_is_aligned) {
    store_global((packet<uint32_t, 2> *)to, pairs);
    return;
  }
  UNROLL for (int at = 0; at < 4; at++) {
    if (row + at < p.rows) store_global(to + at * p.y_row_stride, uint16_t(pairs.at[at / 2] >> at % 2 * 16));
  }
}

// Finishes a tile whose corner is at (first_token, first_row). `workers` threads share it, four rows at a
// time. total(offset) gives the complete sums at that offset of the tile, and is called BATCH times between
// stores.
template <class T, int ROWS, int TOKENS, int BATCH = 1, class Total>
DEVICE void finish_partials(const linear_params &p, int first_token, int first_row, int worker, int workers,
                            Total total) {
  constexpr int ACROSS = ROWS / 4;
  int items = int(smaller(TOKENS, p.tokens - first_token)) * ACROSS;
  KEEP_ROLLED for (int first = worker; first < items; first += BATCH * workers) {
    four_sums values[BATCH];
    UNROLL for (int at = 0; at < BATCH; at++) {
      int item = int(smaller(first + at * workers, items - 1));
      values[at] = total(partial_offset<ROWS>(item / ACROSS, item % ACROSS * 4));
    }
    UNROLL for (int at = 0; at < BATCH; at++) {
      int item = first + at * workers, row = first_row + item % ACROSS * 4;
      if (item >= items || row >= p.rows) continue;
      activate(values[at].at, p.activation);
      store_four<T>(p, first_token + item / ACROSS, row, values[at]);
    }
  }
}
