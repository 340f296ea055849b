// The epilogue that the GPU linear kernels share: scales, bias, the reduction of partial accumulators through
// shared memory, the activation, the gate and the store.
#pragma once

#include "cuda/parts/activation.cuh"
#include "two_four/gpu/formats.cuh"
#include "two_four/gpu/parts.cuh"

// One of a lane's two rows of a 16-row fragment.
DEVICE int fragment_row_of(int first_row, int half) {
  return first_row + 8 * half + thread_index() % WARP / 4;
}

// The scale and the bias for a lane's two rows. They are loaded before the products, to hide their latency.
// When K is split, only one part adds the bias. W8A8 accumulators are not scaled until the parts have been
// added, so that int8 totals are exact.
template <class F>
struct row_terms {
  uint16_t bits[2] = {0, 0};
  float scales[2] = {0, 0};

  DEVICE void load_scales(const part_row &first) {
    if constexpr (F::WIDENS) {
      UNROLL for (int half = 0; half < 2; half++) scales[half] = (first + fragment_row_of(0, half)).scale();
    }
  }

  DEVICE void load_bias(const part_row &first) {
    if constexpr (!F::ROUNDS_X) {
      UNROLL for (int half = 0; half < 2; half++) bits[half] = (first + fragment_row_of(0, half)).bias();
    }
  }

  template <int COUNT>
  DEVICE void apply(const linear_params &p, typename F::acc_type (&acc)[COUNT]) const {
    if constexpr (!F::ROUNDS_X) {
      float bias[2] = {F::widen_result(p, bits[0]), F::widen_result(p, bits[1])};
      UNROLL for (int at = 0; at < COUNT; at++) {
        float factor = F::WIDENS ? scales[at / 2 % 2] * p.widen.unit : 1;
        acc[at] = acc[at] * factor + bias[at / 2 % 2];
      }
    }
  }
};

template <int ROWS>
DEVICE uint32_t partial_offset(int token, int row) {
  return partial_bytes(ROWS, token) + row * 4;
}

// Writes a warp's fragments, 16 rows by 2 * COUNT tokens, into a tile of partial accumulators.
template <int ROWS, class Acc, int COUNT>
DEVICE void store_partials(shared_address tile, int first_token, int first_row, const Acc (&acc)[COUNT]) {
  int lane = thread_index() % WARP;
  shared_address corner = tile + partial_offset<ROWS>(first_token + lane % 4 * 2, first_row + lane / 4);
  UNROLL for (int at = 0; at < COUNT; at++) {
    store_shared(corner + partial_offset<ROWS>(at / 4 * 8 + at % 2, at / 2 % 2 * 8), acc[at]);
  }
}

template <class F>
using four_acc = packet<typename F::acc_type, 4>;

// Applies to four rows' complete sums the scales and bias that row_terms left for later, which is W8A8's.
template <class F, int ROWS>
DEVICE packet<float, 4> with_last_terms(const linear_params &p, int token, int row, int expert,
                                        const four_acc<F> &acc) {
  if constexpr (F::ROUNDS_X) {
    packet<float, 4> values;
    const part_row first = locate<ROWS>(p, row, expert);
    float x_scale = load_global(p.x_scale + token * p.x_scale_stride);
    UNROLL for (int at = 0; at < 4; at++) {
      values.at[at] =
          float(acc.at[at]) * x_scale * (first + at).scale() + F::widen_result(p, (first + at).bias());
    }
    return values;
  } else {
    return acc;
  }
}

template <class F>
DEVICE void store_four(const linear_params &p, int token, int row, const packet<float, 4> &values) {
  packet<uint32_t, 2> pairs = {
      {F::round_results(p, values.at[0], values.at[1]), F::round_results(p, values.at[2], values.at[3])}};
  uint16_t *to = p.y + token * p.y_token_stride + row * p.y_row_stride;
  if (p.y_is_aligned) {
    store_global((packet<uint32_t, 2> *)to, pairs);
    return;
  }
  UNROLL for (int at = 0; at < 4; at++) {
    if (row + at < p.y_columns)
      store_global(to + at * p.y_row_stride, uint16_t(pairs.at[at / 2] >> at % 2 * 16));
  }
}

// Finishes the first `tokens` of a tile whose corner is at (first_token, first_row). `workers` threads share
// it, four outputs at a time. total(offset) gives the complete accumulators at that offset of the tile.
template <class F, int ROWS, class Total>
DEVICE void finish_partials(const linear_params &p, int first_token, int first_row, int tokens, int workers,
                            Total total, int expert = 0) {
  constexpr unsigned TURN = TURN_ROWS<ROWS>;
  // An item's place in the tile, as token * ROWS + row. Items skip up's turns.
  const auto place_of = [&](unsigned item) { return 4 * item + (p.is_gated ? 4 * item / TURN * TURN : 0); };
  const auto finished = [&](int token, int row) {
    return with_last_terms<F, ROWS>(p, first_token + token, first_row + row, expert,
                                    total(partial_offset<ROWS>(token, row)));
  };
  const int items = tokens * ROWS / 4 >> p.is_gated;
  KEEP_ROLLED for (int item = thread_index(); item < items; item += workers) {
    const unsigned place = place_of(item);
    const int column = y_column_of<ROWS>(p, first_row + place % ROWS);
    if (column >= p.y_columns) continue;
    packet<float, 4> results = finished(place / ROWS, place % ROWS);
    activate(results.at, p.activation);
    if (p.is_gated) {
      const packet<float, 4> up = finished(place / ROWS, place % ROWS + TURN);
      UNROLL for (int own = 0; own < 4; own++) results.at[own] *= up.at[own];
    }
    store_four<F>(p, first_token + place / ROWS, column, results);
  }
}

// Finishes a tile whose warps have each taken a share of K, adding their accumulators in a fixed order. Each
// warp has `warp_bytes` of shared memory for them.
template <class F, int ROWS, int TOKENS, int WARPS>
DEVICE void add_warps(const linear_params &p, int first_token, int first_row, int warp_bytes,
                      typename F::acc_type (&acc)[ROWS / 16][TOKENS / 8][4],
                      const row_terms<F> (&terms)[ROWS / 16]) {
  UNROLL for (int quarter = 0; quarter < ROWS / 16; quarter++) {
    UNROLL for (int octet = 0; octet < TOKENS / 8; octet++) {
      terms[quarter].apply(p, acc[quarter][octet]);
      store_partials<ROWS>(shared_base() + thread_index() / WARP * warp_bytes, 8 * octet, 16 * quarter,
                           acc[quarter][octet]);
    }
  }
  sync_block();
  const int tokens = int(smaller(TOKENS, p.tokens - first_token));
  finish_partials<F, ROWS>(p, first_token, first_row, tokens, WARPS * WARP, [&](uint32_t offset) {
    four_acc<F> total = {};
    UNROLL for (int from = 0; from < WARPS; from++) {
      accumulate(total, load_shared<four_acc<F>>(shared_base() + from * warp_bytes + offset));
    }
    return total;
  });
}
