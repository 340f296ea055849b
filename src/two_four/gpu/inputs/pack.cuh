// Pruning tokens to 2:4 and packing them as slabs (format/form.h), in one pass over x.
//
// A thread takes a chunk of 16 columns from two tokens that are 8 apart, since those share their metadata. A
// warp takes LINES such pairs, and its other lanes and the block's other warps run along the columns:
//
//                            warp 0                   warp 1
//                   +-----+-----+-----+-----+-----+-----+-- ...
//   tokens 0 and 8  |   0 |   1 |   2 |   3 |   0 |   1 |         With 8 lines, a warp makes a quarter of a
//   tokens 1 and 9  |   4 |   5 |   6 |   7 |   4 |   5 |         slab, and its stores are contiguous.
//        ...
#pragma once

#include "cuda/parts/activation.cuh"
#include "two_four/format/inputs.h"
#include "two_four/gpu/inputs/params.h"

template <class T, int LINES>
struct token_pruner {
  static constexpr int LINE_LANES = WARP / LINES, CHUNK_WORDS = CHUNK_COLUMNS / 2;
  using piece = packet<uint32_t, 4>;
  using four_floats = packet<float, 4>;
  using chunk_words = uint32_t[CHUNK_WORDS];

  // What a thread keeps of its two tokens. The first has the low half of the nibbles.
  struct kept_chunks {
    piece values[2];
    uint32_t nibbles;
  };

  const packing_params &p;
  const int first_token;  // of the block
  const int lane = thread_index() % WARP, line = lane / LINE_LANES, token = first_token + line;
  const int own_chunk = thread_index() / WARP * LINE_LANES + lane % LINE_LANES;

  // Zeros outside the matrix.
  DEVICE void load(chunk_words &to, const uint16_t *matrix, int64_t stride, int row, int column) const {
    UNROLL for (int at = 0; at < 2; at++) {
      piece loaded = {};
      if (row < p.tokens && column + 8 * at < p.columns)
        loaded = load_global((const piece *)(matrix + row * stride + column) + at);
      UNROLL for (int word = 0; word < 4; word++) to[4 * at + word] = loaded.at[word];
    }
  }

  DEVICE void load_importance(four_floats (&to)[CHUNK_GROUPS], int column) const {
    if (p.importance_is_aligned && column + CHUNK_COLUMNS <= p.columns) {
      UNROLL for (int at = 0; at < CHUNK_GROUPS; at++) to[at] =
          load_global((const four_floats *)(p.importance + column) + at);
      return;
    }
    UNROLL for (four_floats &four : to) four = {{1, 1, 1, 1}};
    if (!p.importance) return;
    UNROLL for (int at = 0; at < CHUNK_COLUMNS; at++) {
      if (column + at < p.columns)
        to[at / 4].at[at % 4] = load_global(p.importance + (column + at) * p.importance_stride);
    }
  }

  static DEVICE float value_at(const uint32_t *words, int at) {
    return widen<T>(uint16_t(words[at / 2] >> at % 2 * 16));
  }

  DEVICE void apply_activation(chunk_words &x, const chunk_words &gate) const {
    float values[CHUNK_COLUMNS];
    UNROLL for (int at = 0; at < CHUNK_COLUMNS; at++) values[at] =
        p.gate ? value_at(gate, at) : value_at(x, at);
    activate(values, p.activation);
    if (p.gate) {
      UNROLL for (int at = 0; at < CHUNK_COLUMNS; at++) values[at] *= value_at(x, at);
    }
    UNROLL for (int at = 0; at < CHUNK_WORDS; at++) x[at] = round_pair<T>(values[2 * at], values[2 * at + 1]);
  }

  DEVICE kept_chunks prune(int chunk) const {
    const int column = chunk * CHUNK_COLUMNS;
    chunk_words x[2];
    UNROLL for (int half = 0; half < 2; half++) load(x[half], p.x, p.x_stride, token + 8 * half, column);
    if (p.gate || p.activation != THIN_IDENTITY) {
      chunk_words gate[2];
      UNROLL for (int half = 0; half < 2; half++) {
        load(gate[half], p.gate, p.gate_stride, p.gate ? token + 8 * half : p.tokens, column);
      }
      UNROLL for (int half = 0; half < 2; half++) apply_activation(x[half], gate[half]);
    }
    four_floats importance[CHUNK_GROUPS];
    load_importance(importance, column);
    kept_chunks kept = {};
    UNROLL for (int group = 0; group < CHUNK_GROUPS; group++) {
      UNROLL for (int half = 0; half < 2; half++) {
        const uint32_t *four = x[half] + 2 * group;
        uint32_t scores[4];
        UNROLL for (int at = 0; at < 4; at++) scores[at] =
            score_of(value_at(four, at), importance[group].at[at]);
        const kept_places places = places_of_best_two(scores);
        kept.values[half].at[group] =
            byte_permute(four[0], four[1], 0x1010 + 0x22 * places.first + 0x2200 * places.second);
        kept.nibbles += nibble_of_places(places) << (16 * half + 4 * group);
      }
    }
    return kept;
  }

  template <packed_form FORM>
  DEVICE chunk_place place(unsigned row, unsigned chunk) const {
    constexpr unsigned SLAB_CHUNKS = SLAB_COLUMNS_OF(FORM) / CHUNK_COLUMNS;
    const int64_t slab = int64_t(row / SLAB_ROWS) * p.steps + chunk / SLAB_CHUNKS;
    return place_in_slab(p.slabs + slab * SLAB_BYTES_OF(FORM), FORM, row % SLAB_ROWS, chunk % SLAB_CHUNKS);
  }
};

template <class T>
DEVICE void pack_inputs(const packing_params &p) {
  const int chunks = p.steps * (SLAB_COLUMNS / CHUNK_COLUMNS);
  const unsigned blocks_across = unsigned(chunks + PACKING_BLOCK_CHUNKS - 1) / PACKING_BLOCK_CHUNKS;
  const token_pruner<T, QUARTER_ROWS / 2> own = {p, int(block_index() / blocks_across * QUARTER_ROWS)};
  const int chunk = block_index() % blocks_across * PACKING_BLOCK_CHUNKS + own.own_chunk;
  if (chunk >= chunks) return;
  const auto kept = own.prune(chunk);
  const chunk_place place = own.template place<FORM_SLABS>(own.token, chunk);
  UNROLL for (int half = 0; half < 2; half++) {
    store_global((packet<uint32_t, 4> *)((char *)place.values + half * ROW_GROUP_BYTES), kept.values[half]);
  }
  store_global((uint32_t *)place.nibbles, kept.nibbles);
}
