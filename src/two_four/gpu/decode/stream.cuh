// 2:4 linear for a few tokens and quantised weights, where only the time to read the weights counts.
//
// The tile, and the warps' turns along K, are those of decode.cuh. But these steps are so short that many
// must be in flight, and a warp cannot wait for just the oldest of its loads into registers. So each warp has
// a cp.async pipeline of its own, DEPTH stages deep. With DEPENDENT, it fills while the previous kernel runs.
//
// Shared memory is [WARPS][DEPTH] stages. A quarter is 16 rows, and a stage holds:
//   values     [QUARTERS][VALUE_BYTES]
//   metadata   [QUARTERS][METADATA_BYTES]
//   x          [tokens that exist][X_PITCH]
// W4's values, metadata and scales stay together instead, as [QUARTERS][W4_MOST_QUARTER_BYTES].
// At the end, each warp's partial accumulators overwrite its stages.
#pragma once

#include "two_four/gpu/decode/stream_params.h"
#include "two_four/gpu/epilogue.cuh"

template <class F, int ROWS, int TOKENS, int WARPS, int DEPTH, bool DEPENDENT>
struct stream_kernel {
  static constexpr int QUARTERS = ROWS / 16, OCTETS = TOKENS / 8;
  static constexpr int X_PIECES = 8 * F::X_TILES, X_PITCH = STREAM_X_PITCH(F::FORM);  // of a token in a step
  static constexpr int PASS_TOKENS = WARP / X_PIECES, X_PASSES = TOKENS / PASS_TOKENS;
  static constexpr int VALUE_BYTES = F::VALUE_BYTES / 4,
                       METADATA_BYTES = F::METADATA_WORDS * QUARTER_METADATA_BYTES;
  static constexpr int METADATA_PIECES = METADATA_BYTES / 16;
  static_assert(F::IS_INT4 || QUARTERS * METADATA_PIECES <= WARP, "one copy brings all the metadata");
  using tile_acc = typename F::acc_type[QUARTERS][OCTETS][4];
  using piece = packet<uint32_t, 4>;

  static constexpr int METADATA_AT = QUARTERS * VALUE_BYTES, X_AT = QUARTERS * F::BYTES / 4;
  static_assert(TOKENS * (ROWS + 4) * 4 <= DEPTH * (X_AT + X_PITCH),
                "partial_bytes fit even one token's stages");

  const linear_params &p;
  const int lane = thread_index() % WARP, warp = uniform_warp_index();
  const int token_tiles = (p.tokens + TOKENS - 1) / TOKENS;
  const int first_token = block_index() % token_tiles * TOKENS,
            first_row = block_index() / token_tiles * ROWS;
  const int tokens = int(smaller(TOKENS, p.tokens - first_token));
  const int stage_size = stream_stage_bytes(F::FORM, ROWS, tokens);
  const shared_address first_stage = shared_base() + warp * DEPTH * stage_size;

  // Where this lane's share of the next step to be fetched lies.
  const char *values[QUARTERS] = {}, *metadata = nullptr;
  const uint16_t *const own_x =
      p.x + (first_token + lane / X_PIECES) * p.x_token_stride + lane % X_PIECES * 8;

  // `start` and `quarter_bytes` are those of a slab's values, or of its metadata.
  DEVICE const char *first_piece(int quarter, int start, int quarter_bytes, int number) const {
    const part_row first = locate<ROWS>(p, first_row + 16 * quarter);
    return first.slab<F>(p) +
           (warp * F::packed_bytes(p) + start + first.quarter() * quarter_bytes + 16 * number);
  }

  DEVICE void fetch_int4(shared_address stage) {
    UNROLL for (int quarter = 0; quarter < QUARTERS; quarter++) {
      const shared_address to = stage + quarter * W4_MOST_QUARTER_BYTES + 16 * lane;
      cp_async_early(to, values[quarter]);
      if (16 * (WARP + lane) < p.quarter_bytes) cp_async_early(to + 16 * WARP, values[quarter] + 16 * WARP);
      values[quarter] += WARPS * F::packed_bytes(p);
    }
  }

  DEVICE void fetch_8_bit(shared_address stage) {
    UNROLL for (int quarter = 0; quarter < QUARTERS; quarter++) {
      UNROLL for (int byte = 0; byte < VALUE_BYTES; byte += 16 * WARP) {
        cp_async_early(stage + quarter * VALUE_BYTES + byte + 16 * lane, values[quarter] + byte);
      }
      values[quarter] += WARPS * F::BYTES;
    }
    if (lane < QUARTERS * METADATA_PIECES) cp_async_early(stage + METADATA_AT + 16 * lane, metadata);
    metadata += WARPS * F::BYTES;
  }

  DEVICE void fetch_weights(shared_address stage) { F::IS_INT4 ? fetch_int4(stage) : fetch_8_bit(stage); }

  // A lane moves one piece in each pass over a step's x.
  DEVICE bool has_token(int pass) const { return PASS_TOKENS * pass + lane / X_PIECES < tokens; }
  DEVICE bool has_columns(int step) const { return (step * X_PIECES + lane % X_PIECES) * 8 < p.x_columns; }
  DEVICE const uint16_t *x_source(int step, int pass) const {
    return own_x + PASS_TOKENS * pass * p.x_token_stride + int64_t(step) * X_PIECES * 8;
  }
  DEVICE shared_address x_place(shared_address stage, int pass) const {
    return stage + X_AT + (PASS_TOKENS * pass + lane / X_PIECES) * X_PITCH + lane % X_PIECES * 16;
  }

  DEVICE void fetch_x(shared_address stage, int step) const {
    UNROLL for (int pass = 0; pass < X_PASSES; pass++) {
      if (has_token(pass)) cp_async(x_place(stage, pass), x_source(step, pass), has_columns(step));
    }
  }

  // The first DEPTH steps of x go through registers. Copies end in order, so a copy of x would wait for all
  // the weights before it.
  DEVICE void load_first_x() const {
    KEEP_ROLLED for (int pass = 0; pass < X_PASSES && has_token(pass); pass++) {
      piece pieces[DEPTH];
      UNROLL for (int stage = 0; stage < DEPTH; stage++) {
        int step = warp + stage * WARPS;
        pieces[stage] = has_columns(step) ? load_global((const piece *)x_source(step, pass)) : piece{};
      }
      UNROLL for (int stage = 0; stage < DEPTH; stage++) {
        store_shared(x_place(first_stage + stage * stage_size, pass), pieces[stage]);
      }
    }
  }

  // One fragment of x for each product along K.
  using step_x = uint32_t[OCTETS][2 * F::X_TILES][4];

  DEVICE void load_x(step_x &x, shared_address stage) const {
    UNROLL for (int octet = 0; octet < OCTETS; octet++) {
      // Columns past the last token repeat it, and are dropped.
      int token = int(smaller(8 * octet + lane % 8, tokens - 1));
      UNROLL for (int at = 0; at < 2 * F::X_TILES; at++) {
        ldmatrix(x[octet][at], stage + X_AT + token * X_PITCH + (4 * at + lane / 8) * 16);
      }
    }
  }

  DEVICE void multiply_int4(tile_acc &acc, shared_address stage, const step_x &x) const {
    UNROLL for (int quarter = 0; quarter < QUARTERS; quarter++) {
      int4_operands own;
      own.load(p, stage + quarter * W4_MOST_QUARTER_BYTES);
      UNROLL for (int at = 0; at < 4; at++) {
        uint32_t fragment[4];
        own.widen<typename F::number>(p, at, fragment);
        UNROLL for (int octet = 0; octet < OCTETS; octet++) {
          own.multiply<typename F::number>(acc[quarter][octet], at, fragment, x[octet][at]);
        }
      }
    }
  }

  DEVICE void multiply(tile_acc &acc, shared_address stage, const step_x &x) const {
    UNROLL for (int quarter = 0; quarter < QUARTERS; quarter++) {
      uint32_t fragments[2][4];
      if constexpr (F::WIDENS) {
        F::widen_values(p, load_shared<piece>(stage + quarter * VALUE_BYTES + 16 * lane), fragments);
      } else {
        UNROLL for (int half = 0; half < 2; half++) {
          load_fragment(fragments[half], stage + quarter * VALUE_BYTES, half);
        }
      }
      using words = typename F::metadata;
      auto own = load_shared<words>(stage + METADATA_AT + (quarter * WARP + lane) * int(sizeof(words)));
      UNROLL for (int octet = 0; octet < OCTETS; octet++) {
        warp_product<F, 0>(acc[quarter][octet], fragments[0], x[octet][0], own);
        warp_product<F, 1>(acc[quarter][octet], fragments[1], x[octet][1], own);
      }
    }
  }

  DEVICE void run() {
    if constexpr (DEPENDENT) allow_next_kernel();
    UNROLL for (int quarter = 0; quarter < QUARTERS; quarter++) {
      values[quarter] = first_piece(quarter, 0, F::IS_INT4 ? p.quarter_bytes : VALUE_BYTES, lane);
    }
    if constexpr (!F::IS_INT4)
      metadata = first_piece(lane / METADATA_PIECES, F::VALUE_BYTES, METADATA_BYTES, lane % METADATA_PIECES);
    UNROLL for (int stage = 0; stage < DEPTH; stage++) {
      if (warp + stage * WARPS < p.steps) fetch_weights(first_stage + stage * stage_size);
      cp_async_commit();
    }
    row_terms<F> terms[QUARTERS];
    UNROLL for (int quarter = 0; quarter < QUARTERS; quarter++) {
      terms[quarter].load_scales(locate<ROWS>(p, first_row + 16 * quarter));
    }
    if constexpr (DEPENDENT) wait_for_previous_kernel();
    load_first_x();
    UNROLL for (int quarter = 0; quarter < QUARTERS; quarter++) {
      if (warp == 0 && p.has_bias) terms[quarter].load_bias(locate<ROWS>(p, first_row + 16 * quarter));
    }

    tile_acc acc = {};
    shared_address stage = first_stage;
    KEEP_ROLLED for (int step = warp; step < p.steps; step += WARPS) {
      cp_async_wait<DEPTH - 1>();
      sync_warp();
      step_x x;
      load_x(x, stage);
      if constexpr (F::IS_INT4) {
        multiply_int4(acc, stage, x);
      } else {
        multiply(acc, stage, x);
      }
      if (step + DEPTH * WARPS < p.steps) {
        sync_warp();
        fetch_weights(stage);
        fetch_x(stage, step + DEPTH * WARPS);
      }
      cp_async_commit();
      stage = stage + stage_size == first_stage + DEPTH * stage_size ? first_stage : stage + stage_size;
    }
    cp_async_wait<0>();
    sync_warp();  // the warp's accumulators overwrite its stages
    add_warps<F, ROWS, TOKENS, WARPS>(p, first_token, first_row, DEPTH * stage_size, acc, terms);
  }
};

// Two blocks must fit on an SM, so that one loads while the other starts or ends.
#define STREAM_KERNEL(arch, F, rows, tokens, warps, depth)                                       \
  KERNEL(sm##arch##_two_four_stream_##rows##x##tokens##_w##warps##d##depth##_##F, linear_params, \
         warps *WARP, 2) {                                                                       \
    stream_kernel<formats::F, rows, tokens, warps, depth, arch == 90>{params}.run();             \
  }
