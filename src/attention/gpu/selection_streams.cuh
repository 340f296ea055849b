// The kernels of a selection that multiply. Sample queries attend to each block of keys alone, and the fill
// lets all queries attend to the dropped blocks' means.
//
// Warps: four, all alike. Each keeps 16 queries in registers. Together they copy the next step of keys while
// each multiplies the present one.
//
// Shared memory, where `Products` arranges a tile for its instructions, mma or wgmma:
//   tiles   [2 stages][keys, and values if they are needed]
#pragma once

#include "attention/gpu/selection_params.h"
#include "attention/gpu/warp_tile.cuh"

template <class Products, int OPERANDS>
struct key_stream {
  static constexpr int SIZE = Products::SIZE, KEYS = Products::KEYS, TILE_BYTES = Products::TILE_BYTES;

  const thin_tensor &keys, &values;
  const int batch, head, lane = warp_tile::lane();

  // The widest queries would leave no registers for the result, so each step reads them again, in parts.
  static constexpr int HELD = SIZE > 128 ? 64 : SIZE;
  const uint16_t *query_rows[2] = {};
  uint32_t q[HELD / 16][4] = {};

  // Columns 8 * at + 2t and the next, as an accumulator or a first operand has them. A null row is zeros.
  DEVICE uint32_t read_pair(const uint16_t *row, int at) const {
    return row && 8 * at < keys.shape[3] ? load_global((const uint32_t *)row + lane % 4 + 4 * at) : 0;
  }

  DEVICE void read_queries(int first_column) {
    UNROLL for (int at = 0; at < HELD / 4; at++) q[at / 4][at % 4] =
        read_pair(query_rows[at % 2], first_column / 8 + at / 2);
  }

  // With zeros after `count` tokens.
  DEVICE void copy_tile(shared_address tile, const thin_tensor &from, int first, int count) const {
    constexpr int PIECES = SIZE / 8, ROWS = 2 * STREAM_QUERIES / PIECES;
    const int piece = thread_index() % PIECES, top = thread_index() / PIECES;
    const uint16_t *source =
        (const uint16_t *)from.data + token_offset(&from, batch, head, first + top) + 8 * piece;
    if (8 * piece >= from.shape[3]) count = 0;
    const shared_address to = Products::piece_of(tile, top, piece);
    UNROLL for (int row = 0; row < KEYS; row += ROWS, source += ROWS * from.strides[2])
        cp_async(to + row * Products::ROW_BYTES, source, row < count - top);
  }

  // Calls visit(first key, scores, the values' tile) for each `stride` keys from `begin` up to `end`.
  template <class Visit>
  DEVICE void for_each_step(int begin, int end, int stride, Visit visit) {
    if (HELD == SIZE) read_queries(0);
    KEEP_ROLLED for (int first = begin - stride, stage = 1; first < end; first += stride, stage ^= 1) {
      const shared_address tile = shared_base() + stage * OPERANDS * TILE_BYTES,
                           next = shared_base() + (stage ^ 1) * OPERANDS * TILE_BYTES;
      cp_async_wait<0>();
      Products::publish_copies();
      sync_block();
      if (const int left = end - first - stride; left > 0) {
        copy_tile(next, keys, first + stride, left < stride ? left : stride);
        if (OPERANDS > 1) copy_tile(next + TILE_BYTES, values, first + stride, left < stride ? left : stride);
        cp_async_commit();
      }
      if (first < begin) continue;
      float scores[KEYS / 2] = {};
      KEEP_ROLLED for (int column = 0; column < SIZE; column += HELD) {
        if (HELD < SIZE) read_queries(column);
        Products::score(scores, q, tile + 2 * column, first);
      }
      visit(first, scores, tile + TILE_BYTES);
    }
  }

  // A bit for each of a step's keys that meets the condition, shifted for `is_set`.
  template <class Condition>
  DEVICE uint64_t find_keys(Condition meets) const {
    uint64_t bits = warp_ballot(meets(lane));
    if (KEYS > WARP) bits |= uint64_t(warp_ballot(meets(WARP + lane))) << WARP;
    return bits >> lane % 4 * 2;
  }

  // For score `at` of this lane.
  DEVICE int key_of(int at) const { return at / 4 * 8 + lane % 4 * 2 + at % 2; }
  static DEVICE bool is_set(uint64_t bits, int at) { return bits >> (at / 4 * 8 + at % 2) & 1; }
};

// A block takes 64 samples, and one span of the keys.
template <class Products, bool OF_PROBES>
DEVICE void attend_samples(const selection_problem &s) {
  using stream = key_stream<Products, 1 + OF_PROBES>;
  constexpr int SIZE = stream::SIZE, KEYS = stream::KEYS;
  const attention_problem &p = s.attention;
  const int tiles = int(divide_up(count_samples(&s, OF_PROBES), STREAM_QUERIES));
  const int spans = int(divide_up(p.lengths[BY_COLUMN], SPAN_KEYS)), plane = block_index() / tiles / spans;
  const int first_sample = block_index() % tiles * STREAM_QUERIES,
            begin = block_index() / tiles % spans * SPAN_KEYS;
  const plane_place place = place_of(&s, plane);
  const int seen = find_sample(&s, OF_PROBES, plane, first_sample + STREAM_QUERIES - 1).last_key + 1;
  const int end = int(smaller(seen, begin + SPAN_KEYS)), block = p.layout.block,
            stride = block < KEYS ? block : KEYS;
  if (end <= begin) return;

  stream pipe = {p.k, p.v, place.batch, place.head / p.group};
  warp_tile own = {};  // as a tile of the partial results
  own.batch = plane, own.first = first_sample + thread_index() / WARP * 16;
  int last_key[2];
  UNROLL for (int half = 0; half < 2; half++) {
    const sample query = find_sample(&s, OF_PROBES, plane, own.token(half));
    pipe.query_rows[half] = (const uint16_t *)(OF_PROBES ? p.q.data : s.mean_q.data) + query.start;
    last_key[half] = query.last_key;
  }

  float acc[SIZE / 2] = {}, sums[2] = {};
  online_softmax softmax;
  softmax.start(own);
  pipe.for_each_step(begin, end, stride, [&](int first, float(&scores)[KEYS / 2], shared_address values) {
    const uint64_t padding =
        p.key_mask.data ? pipe.find_keys([&](int at) { return key_is_padding(p, place.batch, first + at); })
                        : 0;
    if (padding || stride < KEYS || first + KEYS - 1 > last_key[0]) {
      UNROLL for (int at = 0; at < KEYS / 2; at++) {
        const bool is_hidden = stream::is_set(padding, at) || pipe.key_of(at) >= stride ||
                               first + pipe.key_of(at) > last_key[at / 2 % 2];
        sums[at / 2 % 2] += is_hidden ? 0 : scores[at];
        if (is_hidden) scores[at] = -INFINITY;
      }
    } else {
      UNROLL for (int at = 0; at < KEYS / 2; at++) sums[at / 2 % 2] += scores[at];
    }
    softmax.update_softmax(scores, p.scale_log2);
    if (OF_PROBES) softmax.rescale(acc), Products::add_values(acc, scores, values);
    if ((first + stride) & (block - 1) && first + stride < end) return;

    // The block is complete. The shuffle stops the compiler from holding these addresses in registers.
    own.first = shuffle(own.first, 0);
    own.head = first >> lowest_bit(block);
    const float log_count =
        OF_PROBES && s.is_filled
            ? load_global(log_counts_of(s.log_counts, block_columns(&s), place.batch) + own.head)
            : 0;
    float factors[2];
    UNROLL for (int half = 0; half < 2; half++) {
      const float total = sum_of_lanes<4>(softmax.total[half]),
                  sum = OF_PROBES ? sum_of_lanes<4>(sums[half]) : 0;
      factors[half] = total == 0 ? 0 : fast_reciprocal(total);
      if (pipe.lane % 4 == 0) {
        record_sample(&s, OF_PROBES, plane, own.token(half), own.head, softmax.reference[half] + log2f(total),
                      sum * p.scale_log2 * fast_exp2(-log_count) + log_count);
      }
      softmax.reference[half] = -FLT_MAX, softmax.total[half] = sums[half] = 0;
    }
    if (OF_PROBES) store_tile<bf16>(s.partials, own, acc, factors);
    UNROLL for (float &sum : acc) sum = 0;
  });
}

// A block takes 64 queries, and carries on their softmax from the result so far.
template <class T, class Products>
DEVICE void fill(const selection_problem &s) {
  using stream = key_stream<Products, 2>;
  constexpr int SIZE = stream::SIZE;
  const attention_problem &p = s.attention;
  const int tiles = int(divide_up(p.lengths[BY_ROW], STREAM_QUERIES)),
            first_query = block_index() % tiles * STREAM_QUERIES;
  const plane_place place = place_of(&s, block_index() / tiles);
  const auto row_of = [&](int query) { return int(smaller(query, p.lengths[BY_ROW] - 1)) / p.layout.block; };
  stream pipe = {s.mean_k, s.mean_v, place.batch, place.head / p.group};

  // Every warp looks at all the block's rows, so that they agree on whether anything was dropped.
  const int last_row = row_of(first_query + STREAM_QUERIES - 1);
  int kept = 1;
  for (int row = row_of(first_query); row <= last_row; row++) {
    const int whole = whole_columns(&s, row);
    KEEP_ROLLED for (int first = pipe.lane; first < whole; first += 8 * WARP) {
      UNROLL for (int at = 0; at < 8 * WARP; at += WARP) kept &=
          load_global(mask_at(&s.mask, place, row, first + at < whole ? first + at : first)) != 0;
    }
  }
  if (!warp_ballot(!kept)) return;

  warp_tile own = {};
  own.batch = place.batch, own.head = place.head, own.first = first_query + thread_index() / WARP * 16;
  float acc[SIZE / 2];
  online_softmax softmax;
  UNROLL for (int half = 0; half < 2; half++) {
    const bool is_real = own.token(half) < p.lengths[BY_ROW];
    const auto start = [&](const thin_tensor &of) {
      return token_offset(&of, own.batch, own.head, own.token(half));
    };
    pipe.query_rows[half] = is_real ? (const uint16_t *)p.q.data + start(p.q) : nullptr;
    const uint16_t *result = is_real ? (const uint16_t *)p.o.data + start(p.o) : nullptr;
    UNROLL for (int at = 0; at < SIZE / 8; at++) {
      const uint32_t pair = pipe.read_pair(result, at);
      acc[4 * at + 2 * half] = widen<T>(uint16_t(pair)),
                       acc[4 * at + 2 * half + 1] = widen<T>(uint16_t(pair >> 16));
    }
    const float lse = is_real ? load_global((const float *)p.lse.data + start(p.lse)) : -INFINITY;
    softmax.reference[half] = lse == -INFINITY ? -FLT_MAX : lse * LOG2_E;
    softmax.total[half] = lse == -INFINITY ? 0 : 0.25F;  // four lanes share a row
  }

  const int row = row_of(own.first), whole = whole_columns(&s, row);
  const float *log_counts = log_counts_of(s.log_counts, block_columns(&s), place.batch);
  pipe.for_each_step(
      0, whole_columns(&s, last_row), stream::KEYS,
      [&](int first, float(&scores)[stream::KEYS / 2], shared_address values) {
        const uint64_t dropped = pipe.find_keys([&](int at) {
          return first + at < whole && !load_global(mask_at(&s.mask, place, row, first + at));
        });
        UNROLL for (int at = 0; at < stream::KEYS / 2; at++) {
          const auto pair =
              load_global((const packet<float, 2> *)(log_counts + first + pipe.key_of(at & ~3)));
          scores[at] =
              stream::is_set(dropped, at) ? fmaf(scores[at], p.scale_log2, pair.at[at % 2]) : -INFINITY;
        }
        softmax.update_softmax(scores, 1);
        softmax.rescale(acc);
        Products::add_values(acc, scores, values);
      });
  softmax.store<T>(p, own, acc);
}

#define STREAM_KERNEL(name, blocks) KERNEL(name, selection_problem, 2 * STREAM_QUERIES, blocks)
#define STREAM_KERNELS(T, sm, size, blocks)                       \
  STREAM_KERNEL(sm##_selection_scores_##size##_##T, blocks) {     \
    attend_samples<sm##_stream_products<T, size>, false>(params); \
  }                                                               \
  STREAM_KERNEL(sm##_selection_probes_##size##_##T, blocks) {     \
    attend_samples<sm##_stream_products<T, size>, true>(params);  \
  }                                                               \
  STREAM_KERNEL(sm##_selection_fill_##size##_##T, blocks) { fill<T, sm##_stream_products<T, size>>(params); }
