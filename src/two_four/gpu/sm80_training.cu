// Pruning in 4x4 tiles: packing a matrix and its transpose in one pass, and the decay of what that drops.
//
// Choosing masks takes most of the integer instructions that an SM can issue while the bytes stream by. So
// values stay in pairs, two to a register, and a small table replaces the logic that compacts a line, which
// is one row or column of a tile.
//
// A block of two warps packs one slab of 64 x 64. Each thread prunes a patch of 8 x 8 in registers:
//
//     thread 0   thread 1  ...  thread 7          a patch:  +------+------+
//     thread 8   thread 9  ...  thread 15                   | tile | tile |
//       ...                                                 | tile | tile |
//     thread 56  thread 57 ...  thread 63                   +------+------+
//
// Shared memory: the table, [16] line_recipe; the packed slab; and its packed transpose. Both slabs are
// padded against bank conflicts (format/training.h), and leave in coalesced stores.
#include <cmath>
#include <cstring>
#include <type_traits>

#include "cuda/ptx/all.cuh"
#include "two_four/format/training.h"

using piece = packet<uint32_t, 4>;
using four_values = packet<uint32_t, 2>;

// SIZE x SIZE elements of a matrix in registers, with zeros where they overhang it. They are fp32 if WIDE,
// and else of type T.
template <class T, bool WIDE, int SIZE>
struct square {
  static constexpr int PER_WORD = WIDE ? 1 : 2, WORDS = SIZE / PER_WORD, RUN = WORDS < 4 ? WORDS : 4;
  using run = packet<uint32_t, RUN>;
  using element = std::conditional_t<WIDE, uint32_t, uint16_t>;

  element *const corner;
  const int64_t row_stride, column_stride;
  const int rows, columns;  // from the corner to the matrix's edges
  const bool is_whole;      // inside the matrix, and aligned
  run runs[SIZE][WORDS / RUN] = {};

  DEVICE square(const thin_tensor &matrix, bool is_aligned, int top, int left)
      : corner((element *)matrix.data + top * matrix.strides[0] + left * matrix.strides[1]),
        row_stride(matrix.strides[0]),
        column_stride(matrix.strides[1]),
        rows(int(matrix.shape[0]) - top),
        columns(int(matrix.shape[1]) - left),
        is_whole(is_aligned && rows >= SIZE && columns >= SIZE) {
    if (is_whole) {
      for_each_run([](run &words, run *at) { words = load_global(at); });
    } else {
      for_each_element(
          [](uint32_t &bits, int shift, element *at) { bits |= uint32_t(load_global(at)) << shift; });
    }
  }

  DEVICE void write_back() {
    if (is_whole) {
      for_each_run([](run &words, run *at) { store_global(at, words); });
    } else {
      for_each_element(
          [](uint32_t &bits, int shift, element *at) { store_global(at, element(bits >> shift)); });
    }
  }

  DEVICE uint32_t &word(int row, int index) { return runs[row][index / RUN].at[index % RUN]; }

  template <class Visit>
  DEVICE void for_each_run(Visit visit) {
    UNROLL for (int row = 0; row < SIZE; row++) {
      UNROLL for (int at = 0; at < WORDS / RUN; at++)
          visit(runs[row][at], (run *)(corner + row * row_stride) + at);
    }
  }

  template <class Visit>
  DEVICE void for_each_element(Visit visit) {
    UNROLL for (int row = 0; row < SIZE; row++) {
      if (row >= rows) break;
      element *at = corner + row * row_stride;
      UNROLL for (int column = 0; column < SIZE; column++, at += column_stride) {
        if (column < columns) visit(word(row, column / PER_WORD), column % PER_WORD * 16, at);
      }
    }
  }

  // These three take an even column, and mean it and the next.

  DEVICE uint32_t rounded_pair(int row, int column) {
    if constexpr (!WIDE) return word(row, column / 2);
    return round_pair<T>(value(row, column), value(row, column + 1));
  }

  DEVICE void set_pair(int row, int column, float low, float high) {
    if constexpr (WIDE) {
      memcpy(&word(row, column), &low, sizeof low);
      memcpy(&word(row, column + 1), &high, sizeof high);
    } else {
      word(row, column / 2) = round_pair<T>(low, high);
    }
  }

  DEVICE float value(int row, int column) {
    if constexpr (!WIDE) return widen<T>(uint16_t(word(row, column / 2) >> column % 2 * 16));
    float wide;
    memcpy(&wide, &word(row, column / PER_WORD), sizeof wide);
    return wide;
  }
};

struct tile {
  four_values rows[TILE];
  uint32_t mask;

  template <class Square>
  DEVICE void prune(Square &from, int top, int left, mask_kind kind, uint32_t one) {
    uint32_t keys[TILE_CELLS];
    UNROLL for (int cell = 0; cell < TILE_CELLS; cell += 2) {
      uint32_t pair = from.rounded_pair(top + cell / TILE, left + cell % TILE);
      rows[cell / TILE].at[cell / 2 % 2] = pair;
      keys[cell] = key_of(pair, cell);
      keys[cell + 1] = key_of(pair >> 16, cell + 1);
    }
    mask = kind == TRANSPOSABLE ? greedy_mask(keys, one)
           : kind == BY_ROWS    ? mask_by_lines(keys, BY_ROWS)
                                : mask_by_lines(keys, BY_COLUMNS);
  }

  DEVICE four_values column(int index) const {
    uint32_t halves = index % 2 ? 0x7632 : 0x5410;
    return {{byte_permute(rows[0].at[index / 2], rows[1].at[index / 2], halves),
             byte_permute(rows[2].at[index / 2], rows[3].at[index / 2], halves)}};
  }
};

// ---- Packing ----

// How to compact a line, for each value of its four mask bits.
struct alignas(8) line_recipe {
  uint32_t selector;  // for byte_permute, with the line's nibble in the top four bits
  uint32_t kept;      // clears the partner of a lone cell
};

DEVICE line_recipe recipe_for(uint32_t line) {
  uint32_t nibble = nibble_of_line(line), first = nibble % 4, second = nibble / 4;
  return {nibble << 28 | (0x1010 + 0x22 * first + 0x2200 * second),
          (line >> first & 1) * 0xFFFFU | (line >> second & 1) * 0xFFFF0000U};
}

DEVICE shared_address recipe_address(uint32_t line) {
  return shared_base() + line * uint32_t(sizeof(line_recipe));
}

template <bool TRANSPOSE>
struct staged_slab {
  const shared_address start = shared_base() + LINE_TABLE_BYTES + TRANSPOSE * STAGED_SLAB_BYTES;

  // `down` and `across` place the patch in this slab. Each of its rows is half of a core matrix's row.
  DEVICE void add_patch(const tile (&tiles)[2][2], unsigned down, unsigned across) const {
    shared_address values =
        start + down * STAGED_ROW_GROUP_BYTES + across / 2 * STAGED_CORE_BYTES + across % 2 * 8;
    shared_address metadata = start + STAGED_VALUE_BYTES + down / 2 * QUARTER_METADATA_BYTES +
                              across / 2 * 4 + down % 2 * 2 + across % 2;
    UNROLL for (int row = 0; row < PATCH; row++) {
      four_values kept;
      uint32_t nibbles = 0;
      UNROLL for (int group = 1; group >= 0; group--) {
        const tile &from = TRANSPOSE ? tiles[group][row / TILE] : tiles[row / TILE][group];
        four_values line = TRANSPOSE ? from.column(row % TILE) : from.rows[row % TILE];
        auto recipe = load_shared<line_recipe>(recipe_address(
            TRANSPOSE ? column_of_mask(from.mask, row % TILE) : row_of_mask(from.mask, row % TILE)));
        kept.at[group] = byte_permute(line.at[0], line.at[1], recipe.selector) & recipe.kept;
        nibbles = nibbles << 4 | recipe.selector >> 28;
      }
      store_shared(values + 16 * row, kept);
      store_shared(metadata + 16 * row, uint8_t(nibbles));
    }
  }

  DEVICE void copy_to(char *slab) const {
    const unsigned thread = thread_index(), core = thread / 8;
    shared_address from =
        start + core / 4 * STAGED_ROW_GROUP_BYTES + core % 4 * STAGED_CORE_BYTES + thread % 8 * 16;
    UNROLL for (int quarter = 0; quarter < 4; quarter++) {
      store_global((piece *)(slab + quarter * QUARTER_VALUE_BYTES) + thread,
                   load_shared<piece>(from + 2 * quarter * STAGED_ROW_GROUP_BYTES));
    }
    store_global((uint64_t *)(slab + SLAB_VALUE_BYTES) + thread,
                 load_shared<uint64_t>(start + STAGED_VALUE_BYTES + 8 * thread));
  }
};

template <class T, bool WIDE>
DEVICE void prune_and_pack(const training_problem &p) {
  const unsigned slabs_down = slabs_along(p.matrix.shape[0]), slabs_across = slabs_along(p.matrix.shape[1]);
  const unsigned slab_row = block_index() / slabs_across, slab_column = block_index() % slabs_across;
  const unsigned thread = thread_index(), down = thread / PATCHES_ACROSS, across = thread % PATCHES_ACROSS;
  square<T, WIDE, PATCH> patch(p.matrix, p.is_aligned, slab_row * SLAB_ROWS + down * PATCH,
                               slab_column * SLAB_COLUMNS + across * PATCH);
  if (thread < 16) store_shared(recipe_address(thread), recipe_for(thread));
  sync_block();

  tile tiles[2][2];
  auto prune = [&](mask_kind kind) {
    UNROLL for (int at = 0; at < 4; at++) {
      tiles[at / 2][at % 2].prune(patch, at / 2 * TILE, at % 2 * TILE, kind, p.one);
    }
  };
  p.kind == TRANSPOSABLE ? prune(TRANSPOSABLE) : prune(p.kind);  // the four greedy sorts then interleave

  const staged_slab<false> slab;
  const staged_slab<true> transposed;
  if (p.packed) slab.add_patch(tiles, down, across);
  if (p.transposed) transposed.add_patch(tiles, across, down);
  sync_block();
  if (p.packed) slab.copy_to(p.packed + int64_t(block_index()) * SLAB_BYTES);
  if (p.transposed)
    transposed.copy_to(p.transposed + (int64_t(slab_column) * slabs_down + slab_row) * SLAB_BYTES);
}

// ---- Decay: a thread takes one tile ----

template <class T, bool WIDE>
DEVICE void decay_pruned(const training_problem &p) {
  const int64_t number = int64_t(block_index()) * DECAY_THREADS + thread_index();
  const int64_t tiles_across = divide_up(p.matrix.shape[1], TILE);
  const int top = int(number / tiles_across) * TILE, left = int(number % tiles_across) * TILE;
  square<T, WIDE, TILE> matrix(p.matrix, p.is_aligned, top, left),
      gradient(p.gradient, p.is_aligned, top, left);
  tile pruned = {};
  pruned.prune(matrix, 0, 0, p.kind, p.one);
  auto decayed = [&](int row, int column) {
    float before = gradient.value(row, column);
    return pruned.mask >> (TILE * row + column) & 1 ? before
                                                    : fmaf(p.strength, matrix.value(row, column), before);
  };
  UNROLL for (int cell = 0; cell < TILE_CELLS; cell += 2) {
    int row = cell / TILE, column = cell % TILE;
    gradient.set_pair(row, column, decayed(row, column), decayed(row, column + 1));
  }
  gradient.write_back();
}

#define TRAINING_KERNELS(suffix, T, wide)                                                 \
  KERNEL(sm80_prune_and_pack_##suffix, training_problem, PACK_THREADS, (wide) ? 8 : 12) { \
    prune_and_pack<T, wide>(params);                                                      \
  }                                                                                       \
  KERNEL(sm80_decay_pruned_##suffix, training_problem, DECAY_THREADS, 2) { decay_pruned<T, wide>(params); }

TRAINING_KERNELS(f16, f16, false)
TRAINING_KERNELS(bf16, bf16, false)
TRAINING_KERNELS(f32_f16, f16, true)
TRAINING_KERNELS(f32_bf16, bf16, true)
