// 2:4 linear for a few tokens, where only the time to read the weights counts.
//
// A block owns a few rows, and its warps take turns along K. Fragments go straight from global memory to
// registers, DEPTH steps ahead of the products. With DEPENDENT, the first weights are fetched while the
// previous kernel runs.
//
// For one token, a lane loads a single word of a step's x, and each of the product's eight columns takes one
// of its 16-byte pieces. That leaves nearly all registers to the weights.
#pragma once

#include "cuda/device/ptx/bulk.cuh"
#include "cuda/device/ptx/streaming.cuh"
#include "two_four/epilogue.cuh"

template <class F, int ROWS, int TOKENS, int WARPS, int DEPTH, bool DEPENDENT>
struct decode_kernel {
  static constexpr int QUARTERS = ROWS / 16, WIDTH = DECODE_PRODUCT_TOKENS(TOKENS), OCTETS = WIDTH / 8;
  static constexpr int OWN_VALUE_BYTES = F::VALUE_BYTES / 4, OWN_POSITION_BYTES = F::POSITION_WORDS * QUARTER_POSITION_BYTES;
  using tile_sums = typename F::sum[QUARTERS][OCTETS][4];

  // One step's operands. The last index but one is the half of the slab's columns.
  struct operands {
    uint32_t values[QUARTERS][2][4];
    packet<uint32_t, 4> narrow[QUARTERS];  // in place of the values, for W8
    typename F::positions positions[QUARTERS];
    uint32_t x[OCTETS][2][4];
  };

  const linear_params &p;
  const int lane = thread_index() % WARP, warp = thread_index() / WARP;
  const int token_tiles = (p.tokens + TOKENS - 1) / TOKENS;
  const int first_token = block_index() % token_tiles * TOKENS,
            first_row = block_index() / token_tiles * ROWS;
  const int first_quarter = first_row % SLAB_ROWS / 16;
  const char *const slabs = p.weight + int64_t(first_row / SLAB_ROWS) * p.steps * F::BYTES;

  DEVICE const char *values_of(int step) const {
    return slabs + int64_t(step) * F::BYTES + first_quarter * OWN_VALUE_BYTES;
  }

  DEVICE const char *positions_of(int step) const {
    return slabs + int64_t(step) * F::BYTES + F::VALUE_BYTES + first_quarter * OWN_POSITION_BYTES;
  }

  // W8 takes steps in half the time, so its addresses are worked out in advance.
  using narrow_values = packet<uint32_t, 4>;
  const char *const own_values = values_of(0) + lane * sizeof(narrow_values), *const own_positions = positions_of(0) + 4 * lane;
  const uint16_t *const own_x = p.x + first_token * p.x_token_stride + 2 * lane;

  // Each loads the step `first + later`. `later` is a constant, which can become part of the instruction.
  DEVICE void load_narrow(operands &to, int first, int later) const {
    const int64_t offset = int64_t(first) * F::BYTES + later * F::BYTES;
    UNROLL for (int quarter = 0; quarter < QUARTERS; quarter++) {
      to.narrow[quarter] = load_streaming((const narrow_values *)(own_values + offset) + quarter * WARP);
      to.positions[quarter].at[0] = load_weight((const uint32_t *)(own_positions + offset) + quarter * WARP);
    }
  }

  DEVICE void load_weights(operands &to, int first, int later) const {
    if constexpr (F::WIDENS) {
      load_narrow(to, first, later);
    } else {
      load_fragments(to, first + later);
    }
  }

  DEVICE void load_fragments(operands &to, int step) const {
    const uint32_t *values = (const uint32_t *)values_of(step) + lane;
    const uint32_t *positions = (const uint32_t *)positions_of(step) + lane * F::POSITION_WORDS;
    UNROLL for (int quarter = 0; quarter < QUARTERS; quarter++) {
      UNROLL for (int core = 0; core < 8; core++) {
        to.values[quarter][core / 2 % 2][core % 2 * 2 + core / 4] =
            load_weight(values + (quarter * 8 + core) * WARP);
      }
      UNROLL for (int word = 0; word < F::POSITION_WORDS; word++) {
        to.positions[quarter].at[word] = load_weight(positions + quarter * WARP * F::POSITION_WORDS + word);
      }
    }
  }

  DEVICE void load_x(operands &to, int first, int later) const {
    if constexpr (TOKENS == 1) {
      bool exists = later * SLAB_COLUMNS < p.x_columns - 2 * lane - first * SLAB_COLUMNS;
      to.x[0][0][0] = exists ? load_global((const uint32_t *)(own_x + int64_t(first) * SLAB_COLUMNS + later * SLAB_COLUMNS)) : 0;
    } else {
      load_x_fragments(to, first + later);
    }
  }

  DEVICE void load_x_fragments(operands &to, int step) const {
    int column = step * SLAB_COLUMNS;
    UNROLL for (int octet = 0; octet < OCTETS; octet++) {
      int token = first_token + 8 * octet + lane / 4;
      int pieces = token < p.tokens ? (p.x_columns - column) / 8 : 0;
      int64_t first = token * p.x_token_stride + column + lane % 4 * 2;
      UNROLL for (int piece = 0; piece < 8; piece++) {
        to.x[octet][piece / 4][piece % 4] =
            piece < pieces ? load_global((const uint32_t *)(p.x + first) + 4 * piece) : 0;
      }
    }
  }

  // Asks L2 for one more round of steps. More would crowd out the kernel that is still running.
  DEVICE void prefetch_weights() const {
    int step = DEPTH * WARPS + thread_index();
    if (thread_index() >= WARPS * (F::HAS_SCALES ? p.prefetch_rounds : 1) || step >= p.steps) return;
    prefetch_to_l2(values_of(step), QUARTERS * OWN_VALUE_BYTES);
    prefetch_to_l2(positions_of(step), QUARTERS * OWN_POSITION_BYTES);
  }

  DEVICE void multiply(tile_sums &sums, operands step) const {
    if constexpr (TOKENS == 1) {
      const uint32_t word = step.x[0][0][0];
      UNROLL for (int piece = 0; piece < 8; piece++) step.x[0][piece / 4][piece % 4] = lane / 4 == piece ? word : 0;
    }
    UNROLL for (int quarter = 0; quarter < QUARTERS; quarter++) {
      if constexpr (F::WIDENS) F::widen_values(p, step.narrow[quarter], step.values[quarter]);
      UNROLL for (int octet = 0; octet < OCTETS; octet++) {
        warp_product<F, 0>(sums[quarter][octet], step.values[quarter][0], step.x[octet][0],
                         step.positions[quarter]);
        warp_product<F, 1>(sums[quarter][octet], step.values[quarter][1], step.x[octet][1],
                         step.positions[quarter]);
      }
    }
  }

  // Leaves the total of a fragment's eight columns in the first.
  DEVICE void add_columns(typename F::sum (&sums)[4]) const {
    UNROLL for (int at = 0; at < 4; at += 2) {
      sums[at] += sums[at + 1];
      sums[at] += shuffle(sums[at], lane ^ 1);
      sums[at] += shuffle(sums[at], lane ^ 2);
    }
  }

  // Adds the warps' sums, in a fixed order.
  DEVICE void finish(tile_sums &sums, const row_terms<F> (&terms)[QUARTERS]) const {
    const int tile_bytes = partial_bytes(ROWS, WIDTH);
    UNROLL for (int quarter = 0; quarter < QUARTERS; quarter++) {
      UNROLL for (int octet = 0; octet < OCTETS; octet++) {
        if constexpr (TOKENS == 1) add_columns(sums[quarter][octet]);
 terms[quarter].apply(p, sums[quarter][octet]);
        store_partials<ROWS>(shared_base() + warp * tile_bytes, 8 * octet, 16 * quarter,
                             sums[quarter][octet]);
      }
    }
    sync_block();
    finish_partials<F, ROWS, TOKENS>(
        p, first_token, first_row, thread_index(), WARPS * WARP, [&](uint32_t offset) {
          four_sums<F> total = {};
          UNROLL for (int from = 0; from < WARPS; from++) {
            accumulate(total, load_shared<four_sums<F>>(shared_base() + from * tile_bytes + offset));
          }
          return total;
        });
  }

  DEVICE void run() const {
    if constexpr (DEPENDENT) allow_next_kernel();
    operands ahead[DEPTH];
    UNROLL for (int slot = 0; slot < DEPTH; slot++) {
      if (warp + slot * WARPS < p.steps) load_weights(ahead[slot], warp, slot * WARPS);
    }
    if constexpr (DEPENDENT) {
      prefetch_weights();
      wait_for_previous_kernel();
    }
    UNROLL for (int slot = 0; slot < DEPTH; slot++) {
      if (warp + slot * WARPS < p.steps) load_x(ahead[slot], warp, slot * WARPS);
    }
    row_terms<F> terms[QUARTERS];
    UNROLL for (int quarter = 0; quarter < QUARTERS; quarter++) {
      terms[quarter].load(p, first_row + 16 * quarter, warp == 0);
    }

    tile_sums sums = {};
    for (int first = warp; first < p.steps; first += DEPTH * WARPS) {
      UNROLL for (int slot = 0; slot < DEPTH; slot++) {
        int step = first + slot * WARPS, next = step + DEPTH * WARPS;
        if (step < p.steps) multiply(sums, ahead[slot]);
        if (next < p.steps) {
          load_weights(ahead[slot], first, (slot + DEPTH) * WARPS);
          load_x(ahead[slot], first, (slot + DEPTH) * WARPS);
        }
      }
    }
    finish(sums, terms);
  }
};

#define DECODE_KERNEL(arch, F, rows, tokens, warps, depth)                                       \
  KERNEL(sm##arch##_two_four_decode_##rows##x##tokens##_w##warps##d##depth##_##F, linear_params, \
         warps *WARP, tokens == 1 && rows * depth * warps <= 1024 ? (warps == 4 ? 4 : 2) : 1) {                                                                       \
    decode_kernel<formats::F, rows, tokens, warps, depth, arch == 90>{params}.run();                      \
  }
