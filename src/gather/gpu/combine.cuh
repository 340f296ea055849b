// The sum of listed rows of a weight, each scaled by an element of x.
//
// A block computes `across` segments of 128 bytes of columns, for TOKENS of x. The blocks of a cluster share
// out the list. Within a block, a step is 16 listed rows, and the warps of one segment take the steps in
// turn:
//
//               segment 0   segment 1
//     step 0  |  warp 0   |  warp 1   |      a lane loads 16 bytes from each of four rows
//     step 1  |  warp 2   |  warp 3   |
//       ...
//
// All warps first stage a chunk of the list in shared memory, dropping the rows that no token needs. Each
// then streams its rows through registers, DEPTH steps ahead of the products. The reduction has a fixed
// order: lanes, warps, and then blocks.
//
// Shared memory:
//   scan     [COMBINE_WARPS] words, for the prefix sum that compacts the list
//   rows     [PITCH] int32
//   scales   [TOKENS][PITCH] elements of x
// At the end the warps' accumulators, [COMBINE_WARPS][TOKENS][SEGMENT], overwrite all of that.
#pragma once

#include "gather/format/ranking.h"
#include "gather/gpu/combine_epilogue.cuh"
#include "gather/gpu/scan.cuh"

// In a step, a lane holds the same piece of each of four rows: a quad.
using quad = piece[4];

// A warp's accumulators on the ordinary cores. `scales` is the address of the first token's four for this
// lane's quad.
template <class T, int TOKENS>
struct fma_combiner {
  float acc[TOKENS][PIECE_ELEMENTS<T>] = {};

  static DEVICE int piece_index() { return thread_index() % 8; }
  static DEVICE int quad_index() { return thread_index() % WARP / 8; }

  DEVICE void add(const quad &rows, shared_address scales, int token_bytes) {
    UNROLL for (int token = 0; token < TOKENS; token++) {
      auto scale = load_shared<packet<bits_of<T>, 4>>(scales + token * token_bytes);
      UNROLL for (int row = 0; row < 4; row++) {
        UNROLL for (int at = 0; at < PIECE_ELEMENTS<T>; at++) {
          acc[token][at] += to_float<T>(scale.at[row]) * element_of<T>(rows[row], at);
        }
      }
    }
  }

  template <class Put>
  DEVICE void drain(Put put) const {
    UNROLL for (int token = 0; token < TOKENS; token++) {
      UNROLL for (int first = 0; first < PIECE_ELEMENTS<T>; first += 4) {
        four_floats four;
        UNROLL for (int at = 0; at < 4; at++) {
          float pair = acc[token][first + at] + shuffle(acc[token][first + at], thread_index() ^ 8);
          four.at[at] = pair + shuffle(pair, thread_index() ^ 16);
        }
        if (quad_index() == 0) put(token, first, four);
      }
    }
  }
};

// The same on tensor cores, which want two rows' elements of a column in one register. Product `word` covers
// the two columns that this word of each lane's pieces holds.
template <class T, int TOKENS>
struct mma_combiner {
  float acc[TOKENS / 8][4][4] = {};

  static DEVICE int piece_index() { return thread_index() % WARP / 4; }
  static DEVICE int quad_index() { return thread_index() % 4; }

  DEVICE void add(const quad &rows, shared_address scales, int token_bytes) {
    auto lows = [](uint32_t a, uint32_t b) { return (a & 0xFFFF) | b << 16; };
    auto highs = [](uint32_t a, uint32_t b) { return a >> 16 | (b & 0xFFFF0000); };
    UNROLL for (int octet = 0; octet < TOKENS / 8; octet++) {
      auto scale = load_shared<packet<uint32_t, 2>>(scales + (8 * octet + piece_index()) * token_bytes);
      UNROLL for (int word = 0; word < 4; word++) {
        uint32_t a = rows[0].at[word], b = rows[1].at[word], c = rows[2].at[word], d = rows[3].at[word];
        mma<T>(acc[octet][word], {lows(a, b), highs(a, b), lows(c, d), highs(c, d)}, scale.at);
      }
    }
  }

  template <class Put>
  DEVICE void drain(Put put) const {
    UNROLL for (int octet = 0; octet < TOKENS / 8; octet++) {
      UNROLL for (int at = 0; at < 4; at++) {
        const int odd = at % 2, word = at / 2 * 2;
        const float *left = acc[octet][word] + odd, *right = acc[octet][word + 1] + odd;
        put(8 * octet + 2 * quad_index() + odd, 2 * word,
            four_floats{{left[0], left[2], right[0], right[2]}});
      }
    }
  }
};

template <class T, method METHOD, int TOKENS, int DEPTH, bool HOPPER>
struct combine_kernel {
  using combiner =
      std::conditional_t<METHOD == method::mma, mma_combiner<T, TOKENS>, fma_combiner<T, TOKENS>>;
  using bits = bits_of<T>;
  static constexpr int HELD = ENTRIES_PER_THREAD(TOKENS), CHUNK = HELD * COMBINE_THREADS;
  static constexpr int PITCH = CHUNK_PITCH(TOKENS), SEGMENT = SEGMENT_BYTES / sizeof(bits);
  static constexpr int NO_ROW = OUT_OF_RANGE;

  const combine_params &p;
  const int warp = thread_index() / WARP;
  const int down = COMBINE_WARPS / p.across;  // warps that take turns on one segment
  const int rank = block_index() % p.split, tile = block_index() / p.split;
  const int token_tiles = (p.tokens + TOKENS - 1) / TOKENS;
  const int first_token = tile % token_tiles * TOKENS, first_column = tile / token_tiles * p.across * SEGMENT;
  const int turn = warp / p.across;
  const int column = first_column + warp % p.across * SEGMENT + combiner::piece_index() * PIECE_ELEMENTS<T>;
  const uint32_t row_bytes = uint32_t(p.weight.row_stride * sizeof(bits));  // unless strided

  static DEVICE shared_address row_at(int slot) { return shared_base() + 4 * (COMBINE_WARPS + slot); }
  static DEVICE shared_address scale_at(int token, int slot) {
    return row_at(PITCH) + (token * PITCH + slot) * sizeof(bits);
  }
  static DEVICE shared_address acc_at(int of_warp, int token, int segment_column) {
    return shared_base() + ((of_warp * TOKENS + token) * acc_pitch(SEGMENT) + segment_column) * 4;
  }

  static DEVICE int slot_of(int held) { return held * COMBINE_THREADS + thread_index(); }
  static DEVICE bool is_past(int held, int size) { return held > 0 && held * COMBINE_THREADS >= size; }

  DEVICE void load_scales(bits (&scales)[HELD][TOKENS], int first, int size) const {
    const bits *of_entry = address_of<T>(p.x, first_token, first + slot_of(0));
    UNROLL for (int held = 0; held < HELD; held++, of_entry += COMBINE_THREADS * p.x.column_stride) {
      if (is_past(held, size)) break;
      const int tokens = slot_of(held) < size ? p.tokens - first_token : 0;
      const bits *from = of_entry;
      UNROLL for (int token = 0; token < TOKENS; token++, from += p.x.row_stride) {
        scales[held][token] = token < tokens ? load_global(from) : 0;
      }
    }
  }

  DEVICE void stage_listed_rows(int first, int size) const {
    raw_integer rows[HELD];
    UNROLL for (int held = 0; held < HELD; held++) {
      if (is_past(held, size)) break;
      rows[held] = load_entry<true>(p.list, first + slot_of(held), slot_of(held) < size);
    }
    UNROLL for (int held = 0; held < HELD; held++) {
      if (is_past(held, size)) break;
      store_shared(row_at(slot_of(held)), rows[held].below(p.list.neurons));
    }
  }

  // An index out of range gets a scale of NaN, which reaches every sum.
  DEVICE void stage_listed_scales(int first, int size) const {
    bits scales[HELD][TOKENS];
    load_scales(scales, first, size);
    UNROLL for (int held = 0; held < HELD; held++) {
      if (is_past(held, size)) break;
      int slot = slot_of(held);
      bool is_bad = slot < size && load_shared<int>(row_at(slot)) == OUT_OF_RANGE;
      UNROLL for (int token = 0; token < TOKENS; token++) {
        store_shared(scale_at(token, slot), is_bad ? to_bits<T>(not_a_number()) : scales[held][token]);
      }
    }
  }

  // Stages the entries that pass for some token, and returns how many there are.
  DEVICE int stage_passing(int first, int size) const {
    bits scales[HELD][TOKENS];
    load_scales(scales, first, size);
    bool passes[HELD] = {};
    int passing = 0;
    UNROLL for (int held = 0; held < HELD; held++) {
      if (is_past(held, size)) break;
      UNROLL for (bits &scale : scales[held]) {
        if (masked(to_float<T>(scale), p.threshold) == 0) scale = 0;
        passes[held] |= scale != 0;
      }
      passing += passes[held];
    }
    prefix_sum place = scan_block<COMBINE_WARPS>(passing, shared_base());
    auto stage = [](int slot, int row, const bits(&values)[TOKENS]) {
      store_shared(row_at(slot), row);
      UNROLL for (int token = 0; token < TOKENS; token++) store_shared(scale_at(token, slot), values[token]);
    };
    UNROLL for (int held = 0; held < HELD; held++) {
      if (is_past(held, size)) break;
      if (passes[held]) stage(place.before++, first + slot_of(held), scales[held]);
    }
    if (thread_index() < STEP_ROWS) stage(place.total + thread_index(), NO_ROW, {});
    return place.total;
  }

  DEVICE void load_step(quad &to, int step) const {
    auto rows = load_shared<packet<int, 4>>(row_at(step * STEP_ROWS + 4 * combiner::quad_index()));
    UNROLL for (int at = 0; at < 4; at++) {
      to[at] = {};
      if (rows.at[at] == NO_ROW || column >= p.hidden) continue;
      if constexpr (METHOD == method::strided) {
        to[at] =
            load_strided<T>(address_of<T>(p.weight, rows.at[at]), p.weight.column_stride, column, p.hidden);
      } else {
        const char *first_row = (const char *)p.weight.data + column * sizeof(bits);
        to[at] = load_streaming((const piece *)(first_row + uint64_t(uint32_t(rows.at[at])) * row_bytes));
      }
    }
  }

  DEVICE void add_chunk(combiner &acc, int first, int size) const {
    int staged = size;
    if (p.masks_x) {
      staged = stage_passing(first, size);
    } else {
      stage_listed_rows(first, size);
    }
    sync_block();
    const int steps = (staged + STEP_ROWS - 1) / STEP_ROWS;
    quad ahead[DEPTH];
    UNROLL for (int slot = 0; slot < DEPTH; slot++) {
      if (turn + slot * down < steps) load_step(ahead[slot], turn + slot * down);
    }
    if (!p.masks_x) {
      if constexpr (HOPPER) wait_for_previous_kernel();
      stage_listed_scales(first, size);
      sync_block();
    }
    KEEP_ROLLED for (int oldest = turn; oldest < steps; oldest += DEPTH * down) {
      UNROLL for (int slot = 0; slot < DEPTH; slot++) {
        int step = oldest + slot * down, next = step + DEPTH * down;
        if (step >= steps) break;
        acc.add(ahead[slot], scale_at(0, step * STEP_ROWS + 4 * combiner::quad_index()),
                PITCH * sizeof(bits));
        if (next < steps) load_step(ahead[slot], next);
      }
    }
    sync_block();
  }

  // Calls visit(token, column within the block, address in the first turn's accumulators) for every fourth
  // column.
  template <class Visit>
  DEVICE void for_each_four(int first, int stride, Visit visit) const {
    const int tokens = int(smaller(TOKENS, p.tokens - first_token));
    for (int at = first; at < tokens * p.across * (SEGMENT / 4); at += stride) {
      int within = at % (SEGMENT / 4) * 4, segment = at / (SEGMENT / 4) & (p.across - 1);
      int token = at / (SEGMENT / 4) / p.across;
      visit(token, segment * SEGMENT + within, acc_at(segment, token, within));
    }
  }

  DEVICE void finish(const combiner &acc, bool poisoned) const {
    acc.drain([&](int token, int within, four_floats four) {
      store_shared(acc_at(warp, token, combiner::piece_index() * PIECE_ELEMENTS<T> + within), four);
    });
    sync_block();
    const int turn_bytes = acc_at(p.across, 0, 0) - acc_at(0, 0, 0);
    for_each_four(thread_index(), COMBINE_THREADS, [&](int token, int block_column, shared_address at) {
      const float start = poisoned ? not_a_number() : 0;
      four_floats total = {{start, start, start, start}};
      for (int from = 0; from < down; from++)
        accumulate(total, load_shared<four_floats>(at + from * turn_bytes));
      if (p.split > 1) return store_shared(at, total);
      store_combined<T>(p, first_token + token, first_column + block_column, total);
    });
    if constexpr (HOPPER) {
      if (p.split > 1) finish_cluster();
    }
  }

  DEVICE void finish_cluster() const {
    sync_cluster();
    const int first = (warp * p.split + rank) * WARP + thread_index() % WARP;
    for_each_four(first, p.split * COMBINE_THREADS, [&](int token, int block_column, shared_address at) {
      store_combined<T>(p, first_token + token, first_column + block_column, sum_over_cluster(at, p.split));
    });
    sync_cluster_relaxed();  // a block's shared memory must outlive its readers
  }

  // Memory would be idle until x has been read and masked, so it may as well fetch rows that might pass.
  // L2 stays coherent, so this is safe even if the previous kernel is still writing them.
  DEVICE void prefetch_first_rows() const {
    const int row = rank * share_of(p.list.length) + thread_index();
    if (thread_index() >= p.guessed_rows || row >= p.list.length) return;
    const int columns = int(smaller(p.across * SEGMENT, p.hidden - first_column));
    tma_prefetch_bytes(address_of<T>(p.weight, row, first_column), columns * sizeof(bits));
  }

  DEVICE int share_of(int count) const {
    return (count + p.split * STEP_ROWS - 1) / (p.split * STEP_ROWS) * STEP_ROWS;
  }

  DEVICE void run() const {
    if constexpr (HOPPER) {
      if (p.masks_x) prefetch_first_rows();
      p.follows_project ? allow_next_kernel() : wait_for_previous_kernel();
    }
    const int count = load_count<true>(p.list);
    const int share = share_of(count);
    const int end = int(smaller(count, (rank + 1) * share));
    combiner acc;
    KEEP_ROLLED for (int first = rank * share; first < end; first += CHUNK) {
      add_chunk(acc, first, int(smaller(CHUNK, end - first)));
    }
    if constexpr (HOPPER) {
      if (!p.follows_project) allow_next_kernel();
      wait_for_previous_kernel();  // a block with no share has not waited yet
    }
    finish(acc, count == OUT_OF_RANGE);
  }
};
