// The dot products of x with listed rows of a weight, or of a gate and an up projection together.
//
// A block computes ROWS listed rows for TOKENS of x. Its warps are alike, and take the columns in turn:
//
//                 DEPTH * SPAN columns
//               +--------+--------+-----+--------+--
//     ROWS      | warp 0 | warp 1 | ... | warp 0 |      each row may lie anywhere in the weight
//               +--------+--------+-----+--------+--
//
// Weights go straight from global memory to registers. Blocks are small, so that the hardware's scheduler
// balances any length of list.
//
// Shared memory is [warps + 1][TOKENS][ROWS] floats: each warp's partial accumulators, and then the masked
// gates.
#pragma once

#include "gather/format/ranking.h"
#include "gather/gpu/elements.cuh"

// A warp's accumulators on the ordinary cores. Its lanes lie along the row, and each meets every row and
// token.
template <class T, int ROWS, int TOKENS>
struct fma_dots {
  static constexpr int LANE_ROWS = ROWS, LANE_TOKENS = TOKENS, LANES_ALONG = WARP;
  float acc[ROWS][TOKENS] = {};

  static DEVICE int place(int slot) { return slot; }

  DEVICE void add(const piece (&weights)[ROWS], const piece (&x)[TOKENS]) {
    UNROLL for (int at = 0; at < PIECE_ELEMENTS<T>; at++) {
      UNROLL for (int row = 0; row < ROWS; row++) {
        UNROLL for (int token = 0; token < TOKENS; token++) {
          acc[row][token] += element_of<T>(weights[row], at) * element_of<T>(x[token], at);
        }
      }
    }
  }

  template <class Put>
  DEVICE void drain(Put put) const {
    const int lane = thread_index() % WARP;
    UNROLL for (int cell = 0; cell < ROWS * TOKENS; cell++) {
      float sum = acc[cell % ROWS][cell / ROWS];
      UNROLL for (int flip = WARP / 2; flip > 0; flip /= 2) sum += shuffle(sum, lane ^ flip);
      if (lane == 0) put(cell % ROWS, cell / ROWS, sum);
    }
  }
};

// The same on tensor cores. A sum does not care in which order its columns come, so a piece of eight adjacent
// ones serves as two fragments, with no shuffle.
template <class T, int ROWS, int TOKENS>
struct mma_dots {
  static constexpr int LANE_ROWS = ROWS / 8, LANE_TOKENS = TOKENS / 8, LANES_ALONG = 4;
  float acc[ROWS / 16][LANE_TOKENS][4] = {};

  static DEVICE int place(int slot) { return 8 * slot + thread_index() % WARP / 4; }

  DEVICE void add(const piece (&weights)[LANE_ROWS], const piece (&x)[LANE_TOKENS]) {
    UNROLL for (int word = 0; word < 4; word += 2) {
      UNROLL for (int slot = 0; slot < LANE_ROWS; slot += 2) {
        const uint32_t *low = weights[slot].at + word, *high = weights[slot + 1].at + word;
        UNROLL for (int octet = 0; octet < LANE_TOKENS; octet++) {
          mma<T>(acc[slot / 2][octet], {low[0], high[0], low[1], high[1]},
                 {x[octet].at[word], x[octet].at[word + 1]});
        }
      }
    }
  }

  template <class Put>
  DEVICE void drain(Put put) const {
    UNROLL for (int slot = 0; slot < LANE_ROWS; slot++) {
      UNROLL for (int at = 0; at < 2 * LANE_TOKENS; at++) {
        put(place(slot), at / 2 * 8 + thread_index() % 4 * 2 + at % 2,
            acc[slot / 2][at / 2][slot % 2 * 2 + at % 2]);
      }
    }
  }
};

template <class T, method METHOD, int TOKENS, int ROWS, int DEPTH, bool DEPENDENT>
struct project_kernel {
  using dots =
      std::conditional_t<METHOD == method::mma, mma_dots<T, ROWS, TOKENS>, fma_dots<T, ROWS, TOKENS>>;
  static constexpr int SPAN = dots::LANES_ALONG * PIECE_ELEMENTS<T>;  // columns in a warp's step

  static_assert((ROWS & (ROWS - 1)) == 0, "entry_of takes a remainder with a mask");

  // A null row reads as zeros.
  struct row_view {
    const bits_of<T> *start;
    int64_t stride;
  };
  using lane_rows = row_view[dots::LANE_ROWS];

  const project_params &p;
  const int warp = thread_index() / WARP, warps = block_threads() / WARP;
  // When nothing depends on the gate, the lower half of the block's rows are gate rows and the rest up rows.
  const bool paired = p.gated && !p.gate_first;
  const int entries = paired ? ROWS / 2 : ROWS;
  const int token_tiles = (p.tokens + TOKENS - 1) / TOKENS;
  const int first_token = block_index() % token_tiles * TOKENS;
  const int first_entry = block_index() / token_tiles * entries;

  static DEVICE row_view row_of(const matrix_params &matrix, int row, bool wanted) {
    return {wanted ? address_of<T>(matrix, row) : nullptr, matrix.column_stride};
  }

  template <bool READ_ONCE>
  DEVICE piece load(const row_view &row, int column) const {
    if (!row.start || column >= p.hidden) return {};
    if constexpr (METHOD == method::strided) return load_strided<T>(row.start, row.stride, column, p.hidden);
    const piece *from = (const piece *)(row.start + column);
    return READ_ONCE ? load_streaming(from) : load_global(from);
  }

  static DEVICE shared_address cell(int tile, int row, int token) {
    return shared_base() + ((tile * TOKENS + token) * acc_pitch(ROWS) + row) * 4;
  }

  DEVICE void multiply(const lane_rows &rows) const {
    row_view tokens[dots::LANE_TOKENS];
    UNROLL for (int slot = 0; slot < dots::LANE_TOKENS; slot++) {
      int token = first_token + dots::place(slot);
      tokens[slot] = row_of(p.x, token, token < p.tokens);
    }
    dots acc;
    KEEP_ROLLED for (int first = warp * DEPTH * SPAN; first < p.hidden; first += warps * DEPTH * SPAN) {
      piece weights[DEPTH][dots::LANE_ROWS], x[DEPTH][dots::LANE_TOKENS];
      int column = first + thread_index() % dots::LANES_ALONG * PIECE_ELEMENTS<T>;
      UNROLL for (int slot = 0; slot < dots::LANE_ROWS; slot++) {
        UNROLL for (int step = 0; step < DEPTH; step++) {
          weights[step][slot] = load<true>(rows[slot], column + step * SPAN);
        }
      }
      UNROLL for (int slot = 0; slot < dots::LANE_TOKENS; slot++) {
        UNROLL for (int step = 0; step < DEPTH; step++) {
          x[step][slot] = load<false>(tokens[slot], column + step * SPAN);
        }
      }
      UNROLL for (int step = 0; step < DEPTH; step++) acc.add(weights[step], x[step]);
    }
    acc.drain([&](int row, int token, float sum) { store_shared(cell(warp, row, token), sum); });
    sync_block();
  }

  DEVICE float total(int row, int token, const vector_params &bias, int neuron) const {
    float sum = load_bias<T>(bias, neuron);
    for (int from = 0; from < warps; from++) sum += load_shared<float>(cell(from, row, token));
    return sum;
  }

  // Keeps the masked gates, and points `rows` at the up rows that some token needs. There are no indices.
  DEVICE void apply_gates(lane_rows &rows) const {
    for (int at = thread_index(); at < ROWS * TOKENS; at += block_threads()) {
      int row = at % ROWS, token = at / ROWS;
      bool exists = first_entry + row < p.list.length && first_token + token < p.tokens;
      float gate = exists ? activated(total(row, token, p.bias, first_entry + row), p.activation) : 0;
      store_shared(cell(warps, row, token), masked(gate, p.threshold));
    }
    sync_block();
    UNROLL for (int slot = 0; slot < dots::LANE_ROWS; slot++) {
      int row = dots::place(slot);
      bool needed = false;
      for (int token = 0; token < TOKENS; token++) needed |= load_shared<float>(cell(warps, row, token)) != 0;
      rows[slot] = row_of(p.up, first_entry + row, needed);
    }
  }

  DEVICE float result(int row, int token, int count) const {
    if (count == OUT_OF_RANGE) return not_a_number();
    if (first_entry + row >= count) return 0;
    int neuron = load_entry(p.list, first_entry + row, true).below(p.list.neurons);
    if (neuron == OUT_OF_RANGE) return not_a_number();
    if (p.gate_first) {
      float gate = load_shared<float>(cell(warps, row, token));
      return gate == 0 ? 0 : gate * total(row, token, p.up_bias, neuron);
    }
    float value = activated(total(row, token, p.bias, neuron), p.activation);
    return paired ? value * total(row + entries, token, p.up_bias, neuron) : value;
  }

  DEVICE void run() const {
    if constexpr (DEPENDENT) {
      // In this order, so that a combining kernel that has started knows all earlier work to have ended.
      wait_for_previous_kernel();
      allow_next_kernel();
    }
    auto entry_of = [&](int slot) { return first_entry + (dots::place(slot) & (entries - 1)); };
    raw_integer listed[dots::LANE_ROWS];  // bounded by the length, so that they need not wait for the count
    UNROLL for (int slot = 0; slot < dots::LANE_ROWS; slot++) {
      listed[slot] = load_entry(p.list, entry_of(slot), entry_of(slot) < p.list.length);
    }
    const int count = load_count(p.list);
    lane_rows rows;
    UNROLL for (int slot = 0; slot < dots::LANE_ROWS; slot++) {
      int neuron = entry_of(slot) < count ? listed[slot].below(p.list.neurons) : OUT_OF_RANGE;
      rows[slot] = row_of(dots::place(slot) < entries ? p.weight : p.up, neuron, neuron != OUT_OF_RANGE);
    }
    KEEP_ROLLED for (bool gates_pending = p.gate_first; first_entry < count; gates_pending = false) {
      multiply(rows);
      if (!gates_pending) break;
      apply_gates(rows);
    }
    for (int at = thread_index(); at < ROWS * TOKENS; at += block_threads()) {
      int row = at % ROWS, token = at / ROWS;
      if (row >= entries || first_entry + row >= p.list.length || first_token + token >= p.tokens) continue;
      store_global(address_of<T>(p.y, first_token + token, first_entry + row),
                   to_bits<T>(result(row, token, count)));
    }
  }
};
