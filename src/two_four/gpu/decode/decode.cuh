// 2:4 linear for a few tokens, where only the time to read the weights counts.
//
// A block computes ROWS of the weight for TOKENS of x. A step is one slab along K (format/form.h):
//
//            step 0   step 1        step WARPS
//          +--------+--------+-----+--------+--        TOKENS
//     ROWS | warp 0 | warp 1 | ... | warp 0 |     ->  +-----+   one partial tile in each warp,
//          +--------+--------+-----+--------+--       +-----+   as 16 x 8 fragments of mma.sp
//
// Warps: all alike. Each loads its fragments straight from global memory into registers, DEPTH of its steps
// ahead of its products. With DEPENDENT, the first weights are fetched while the previous kernel still runs.
//
// Shared memory: only the epilogue's [WARPS][TOKENS][ROWS + 4] partial accumulators, which are added in
// order.
#pragma once

#include "two_four/gpu/epilogue.cuh"

template <class T, int ROWS, int TOKENS, int WARPS, int DEPTH, bool DEPENDENT>
struct decode_kernel {
  using F = wide_format<T, FORM_SLABS>;
  static constexpr int QUARTERS = ROWS / 16, OCTETS = TOKENS / 8;  // fragments down and across
  static_assert(ROWS % 16 == 0 && SLAB_ROWS % ROWS == 0 && TOKENS % 8 == 0, "whole fragments of one slab");

  // One step's operands. The last index but one is the half of the slab's columns.
  struct operands {
    uint32_t values[QUARTERS][2][4];
    uint32_t metadata[QUARTERS];
    uint32_t x[OCTETS][2][4];
  };

  const linear_params &p;
  const int lane = thread_index() % WARP, warp = thread_index() / WARP;
  const int token_tiles = (p.tokens + TOKENS - 1) / TOKENS;
  const int first_token = block_index() % token_tiles * TOKENS,
            first_row = block_index() / token_tiles * ROWS;

  // Where each half of the tile starts, since gate and up are different weights.
  static constexpr int HALVES = QUARTERS > 1 ? 2 : 1, HALF_QUARTERS = QUARTERS / HALVES;
  const char *slabs[HALVES] = {};
  int first_quarters[HALVES] = {};

  DEVICE void find_weights() {
    UNROLL for (int half = 0; half < HALVES; half++) {
      const part_row first = locate<ROWS>(p, first_row + half * ROWS / 2);
      slabs[half] = first.slab<F>(p);
      first_quarters[half] = first.quarter();
    }
  }

  // Offsets along a row have 32 bits, which saves the registers that let two blocks share an SM.
  DEVICE const char *values_of(int half, int step, int byte = 0) const {
    return slabs[half] + (uint32_t(step) * SLAB_BYTES + first_quarters[half] * QUARTER_VALUE_BYTES + byte);
  }

  DEVICE const char *metadata_of(int half, int step, int byte = 0) const {
    return slabs[half] + (uint32_t(step) * SLAB_BYTES + SLAB_VALUE_BYTES +
                          first_quarters[half] * QUARTER_METADATA_BYTES + byte);
  }

  DEVICE void load_weights(operands &to, int step) const {
    UNROLL for (int quarter = 0; quarter < QUARTERS; quarter++) {
      const int half = quarter / HALF_QUARTERS, within = quarter % HALF_QUARTERS;
      UNROLL for (int core = 0; core < 8; core++) {
        to.values[quarter][core / 2 % 2][core % 2 * 2 + core / 4] =
            load_weight((const uint32_t *)values_of(half, step, 4 * lane) + (within * 8 + core) * WARP);
      }
      to.metadata[quarter] = load_weight((const uint32_t *)metadata_of(half, step, 4 * lane) + within * WARP);
    }
  }

  DEVICE void load_x(operands &to, int step) const {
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
    if (thread_index() >= WARPS || step >= p.steps) return;
    UNROLL for (int half = 0; half < HALVES; half++) {
      tma_prefetch_bytes(values_of(half, step), HALF_QUARTERS * QUARTER_VALUE_BYTES);
      tma_prefetch_bytes(metadata_of(half, step), HALF_QUARTERS * QUARTER_METADATA_BYTES);
    }
  }

  static DEVICE void multiply(float (&acc)[QUARTERS][OCTETS][4], const operands &step) {
    UNROLL for (int quarter = 0; quarter < QUARTERS; quarter++) {
      UNROLL for (int octet = 0; octet < OCTETS; octet++) {
        mma_sparse<T, 0>(acc[quarter][octet], step.values[quarter][0], step.x[octet][0],
                         step.metadata[quarter]);
        mma_sparse<T, 1>(acc[quarter][octet], step.values[quarter][1], step.x[octet][1],
                         step.metadata[quarter]);
      }
    }
  }

  DEVICE void run() {
    if constexpr (DEPENDENT) allow_next_kernel();
    find_weights();
    operands ahead[DEPTH];
    UNROLL for (int slot = 0; slot < DEPTH; slot++) {
      if (warp + slot * WARPS < p.steps) load_weights(ahead[slot], warp + slot * WARPS);
    }
    if constexpr (DEPENDENT) {
      prefetch_weights();
      wait_for_previous_kernel();
    }
    UNROLL for (int slot = 0; slot < DEPTH; slot++) {
      if (warp + slot * WARPS < p.steps) load_x(ahead[slot], warp + slot * WARPS);
    }
    row_terms<F> terms[QUARTERS];
    UNROLL for (int quarter = 0; quarter < QUARTERS; quarter++) {
      if (warp == 0 && p.has_bias) terms[quarter].load_bias(locate<ROWS>(p, first_row + 16 * quarter));
    }

    float acc[QUARTERS][OCTETS][4] = {};
    for (int first = warp; first < p.steps; first += DEPTH * WARPS) {
      UNROLL for (int slot = 0; slot < DEPTH; slot++) {
        int step = first + slot * WARPS, next = step + DEPTH * WARPS;
        if (step < p.steps) multiply(acc, ahead[slot]);
        if (next < p.steps) {
          load_weights(ahead[slot], next);
          load_x(ahead[slot], next);
        }
      }
    }
    add_warps<F, ROWS, TOKENS, WARPS>(p, first_token, first_row, partial_bytes(ROWS, TOKENS), acc, terms);
  }
};

// Two blocks of 8 warps must fit on an SM of Hopper, so that one loads while the other starts or ends.
#define DECODE_KERNEL(arch, T, rows, tokens, warps, depth)                                       \
  KERNEL(sm##arch##_two_four_decode_##rows##x##tokens##_w##warps##d##depth##_##T, linear_params, \
         warps *WARP, arch == 90 && warps == 8 ? 2 : 1) {                                        \
    decode_kernel<T, rows, tokens, warps, depth, arch == 90>{params}.run();                      \
  }
