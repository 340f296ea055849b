// The main loop of the kernel for any GPU: a cp.async pipeline that feeds mma.sp through ldmatrix.
//
// The tile is ROWS of the weight by TOKENS of x, and a step is one slab along K (format/form.h):
//
//                WARP_TOKENS
//               +-----------+-----------+
//      slab 0   |  warp 0   |  warp 2   |   a warp holds 4 x OCTETS fragments of 16 x 8
//      slab 1   |  warp 1   |  warp 3   |
//               +-----------+-----------+
//
// Warps: all alike. They copy a stage together, STAGES - 1 steps ahead, and each multiplies its own part.
//
// Shared memory is [STAGES] of: x [X_TILES][TOKENS][128 bytes], swizzled, and then the slabs as they lie in
// global memory.
#pragma once

#include "cuda/parts/scheduler.cuh"
#include "two_four/gpu/formats.cuh"
#include "two_four/gpu/parts.cuh"
#include "two_four/gpu/sm80_params.h"

// A block has one tile.
template <int ROWS, int TOKENS>
DEVICE work_tile sm80_tile_of_block(const linear_params &p) {
  const tile_place place = place_in_bands(block_index(), (p.rows + ROWS - 1) / ROWS,
                                          (p.tokens + TOKENS - 1) / TOKENS, SM80_BAND_TOKENS / TOKENS);
  const int token = place.column * TOKENS;
  return {place.row * ROWS, token, int(smaller(TOKENS, p.tokens - token)), 0, p.steps, 0};
}

template <class F, int ROWS, int TOKENS, int WARP_TOKENS, int STAGES>
struct sm80_mainloop {
  static constexpr int SLABS = ROWS / SLAB_ROWS, THREADS = SLABS * TOKENS / WARP_TOKENS * WARP;
  static constexpr int OCTETS = WARP_TOKENS / 8;
  static_assert(ROWS % SLAB_ROWS == 0 && TOKENS * 8 % THREADS == 0, "the copies need no bounds");
  using tile_acc = typename F::acc_type[4][OCTETS][4];

  const linear_params &p;
  const work_tile tile;
  const int lane = thread_index() % WARP, warp = thread_index() / WARP;
  const int warp_slab = warp % SLABS, warp_token = warp / SLABS * WARP_TOKENS;

  static DEVICE shared_address x_of(int stage) {
    return shared_base() + stage * stage_bytes(F::FORM, ROWS, TOKENS);
  }
  static DEVICE shared_address slab_of(int stage, int slab) {
    return x_of(stage) + F::X_TILES * TOKENS * X_STEP_BYTES + slab * F::BYTES;
  }

  DEVICE void fetch(int step, int stage) const {
    if (step < p.steps) {
      UNROLL for (int slab = 0; slab < SLABS; slab++) {
        const part_row first = locate<ROWS>(p, tile.row + slab * SLAB_ROWS, tile.expert);
        const char *from = first.slab<F>(p) + int64_t(step) * F::packed_bytes(p);
        UNROLL for (int pass = 0; pass * THREADS * 16 < F::BYTES; pass++) {
          int byte = (pass * THREADS + thread_index()) * 16;
          if (byte < F::packed_bytes(p)) cp_async(slab_of(stage, slab) + byte, from + byte);
        }
      }
      UNROLL for (int at = 0; at < F::X_TILES; at++) {
        int piece = thread_index() % 8, column = (step * F::X_TILES + at) * SLAB_COLUMNS + 8 * piece;
        UNROLL for (int pass = 0; pass < TOKENS * 8 / THREADS; pass++) {
          int token = (pass * THREADS + thread_index()) / 8;
          bool real = token < tile.tokens && column < p.x_columns;
          cp_async(x_of(stage) + at * TOKENS * X_STEP_BYTES + swizzled(token, piece),
                   real ? p.x + (tile.token + token) * p.x_token_stride + column : p.x, real);
        }
      }
    }
    cp_async_commit();
  }

  template <int HALF>
  DEVICE void multiply_half(tile_acc &acc, int stage, const typename F::metadata (&metadata)[4]) const {
    uint32_t values[4][4];
    UNROLL for (int quarter = 0; quarter < 4; quarter++) {
      if constexpr (F::WIDENS) {
        auto narrow = load_shared<packet<uint32_t, 2>>(slab_of(stage, warp_slab) +
                                                       (quarter * WARP + lane) * 16 + 8 * HALF);
        F::widen_half(p, narrow.at[0], narrow.at[1], values[quarter]);
      } else {
        load_fragment(values[quarter], slab_of(stage, warp_slab) + quarter * QUARTER_VALUE_BYTES, HALF);
      }
    }
    UNROLL for (int octet = 0; octet < OCTETS; octet++) {
      uint32_t x[4];
      ldmatrix(x, x_of(stage) + swizzled(warp_token + 8 * octet + lane % 8, 4 * HALF + lane / 8));
      UNROLL for (int quarter = 0; quarter < 4; quarter++) {
        warp_product<F, HALF>(acc[quarter][octet], values[quarter], x, metadata[quarter]);
      }
    }
  }

  DEVICE void multiply_int4(tile_acc &acc, int stage) const {
    int4_operands own[4];
    UNROLL for (int quarter = 0; quarter < 4; quarter++) {
      own[quarter].load(p, slab_of(stage, warp_slab) + quarter * p.quarter_bytes);
    }
    UNROLL for (int at = 0; at < 4; at++) {
      uint32_t values[4][4];
      UNROLL for (int quarter = 0; quarter < 4; quarter++) own[quarter].widen<typename F::number>(
          p, at, values[quarter]);
      UNROLL for (int octet = 0; octet < OCTETS; octet++) {
        uint32_t x[4];
        ldmatrix(x, x_of(stage) + at / 2 * TOKENS * X_STEP_BYTES +
                        swizzled(warp_token + 8 * octet + lane % 8, at % 2 * 4 + lane / 8));
        UNROLL for (int quarter = 0; quarter < 4; quarter++) {
          own[quarter].multiply<typename F::number>(acc[quarter][octet], at, values[quarter], x);
        }
      }
    }
  }

  DEVICE void multiply_stage(tile_acc &acc, int stage) const {
    if constexpr (F::IS_INT4) {
      multiply_int4(acc, stage);
    } else {
      typename F::metadata metadata[4];
      UNROLL for (int quarter = 0; quarter < 4; quarter++) {
        metadata[quarter] = load_metadata<F>(slab_of(stage, warp_slab), quarter * WARP + lane);
      }
      multiply_half<0>(acc, stage, metadata);
      multiply_half<1>(acc, stage, metadata);
    }
  }

  // Adds the tile's products to `acc`. Other warps may still be reading the stages when it returns.
  DEVICE void multiply(tile_acc &acc) const {
    UNROLL for (int step = 0; step < STAGES - 1; step++) fetch(step, step);
    for (int step = 0, stage = 0, freed = STAGES - 1; step < p.steps; step++) {
      cp_async_wait<STAGES - 2>();
      sync_block();
      fetch(step + STAGES - 1, freed);
      if (warp_token < tile.tokens) multiply_stage(acc, stage);
      freed = stage;
      stage = stage + 1 == STAGES ? 0 : stage + 1;
    }
  }
};
