// The epilogue of Hopper's kernel: scales, bias, the reduction of split-K, the activation, the gate and the
// store.
//
// The accumulators hold the transpose of y. A consumer turns them with stmatrix into a store buffer,
// [token][64 rows], which TMA then writes out.
#pragma once

#include "two_four/gpu/epilogue.cuh"
#include "two_four/gpu/hopper/splits.cuh"

template <class Block>
struct sm90_epilogue {
  using F = typename Block::format;
  static constexpr int ROWS = Block::ROWS, TOKENS = Block::TOKENS, CONSUMERS = Block::CONSUMERS,
                       OWN_SLABS = Block::OWN_SLABS;
  static constexpr int ALL_CONSUMERS_BARRIER = 1, OWN_BARRIERS = 2;
  static constexpr bool CAN_SPLIT = !Block::IS_GROUPED && SM90_CAN_SPLIT(ROWS, TOKENS);
  using tile_acc = typename Block::tile_acc;
  using tile_results = float[OWN_SLABS][TOKENS / 2];

  const Block &block;
  const sm90_params &params = block.params;
  const linear_params &p = params.linear;
  const int thread = block.thread;
  const shared_address store_buffer = block.store_buffers + block.warpgroup * block.store_buffer_bytes;
  int first_stored = 0;  // of the tile's tokens

  DEVICE bool is_split() const { return CAN_SPLIT && params.schedule.splits > 1; }
  DEVICE void sync_warpgroup() const { sync_threads(OWN_BARRIERS + block.warpgroup, WARPGROUP); }

  DEVICE void wait_for_store_buffer() const {
    if (thread == 0) tma_store_wait<0>();
    sync_warpgroup();
  }

  // For a y that TMA cannot address.
  DEVICE void copy_store_buffer(int token, int count, int first_row) const {
    int row = thread % SLAB_ROWS;
    if (first_row + row >= p.y_columns) return;
    uint16_t *to = p.y + token * p.y_token_stride + (first_row + row) * p.y_row_stride;
    KEEP_ROLLED for (int at = thread / SLAB_ROWS; at < count; at += WARPGROUP / SLAB_ROWS) {
      store_global(to + at * p.y_token_stride,
                   load_shared<uint16_t>(store_buffer + swizzled(at, row / 8) + row % 8 * 2));
    }
  }

  // For a tile that ends inside y, where TMA cannot clip it.
  DEVICE void copy_pieces(int token, int count, int first_row) const {
    using piece = packet<uint32_t, 4>;
    const int row = first_row + thread % 8 * 8;
    if (row >= p.y_columns) return;
    KEEP_ROLLED for (int at = thread / 8; at < count; at += WARPGROUP / 8) {
      store_global((piece *)(p.y + (token + at) * p.y_token_stride + row),
                   load_shared<piece>(store_buffer + swizzled(at, thread % 8)));
    }
  }

  // Transposes a slab's results into the store buffer, in as many rounds as that takes. The last round leaves
  // during the next tile's products.
  DEVICE void store_slab(const float (&acc)[TOKENS / 2], int column, const work_tile &tile) const {
    if (column >= p.y_columns) return;
    uint32_t pairs[TOKENS / STORE_STEP][4];
    UNROLL for (int at = 0; at < TOKENS / 4; at++) {
      pairs[at / 4][at % 4] = F::round_results(p, acc[2 * at], acc[2 * at + 1]);
      if (at % 4 == 3) pin_registers(pairs[at / 4]);
    }
    const int lane = thread % WARP;
    const shared_address own =
        store_buffer + swizzled(lane / 16 * 8 + lane % 8, block.warp % 4 * 2 + lane / 8 % 2);
    KEEP_ROLLED for (int first = first_stored; first < tile.tokens; first += params.store_tokens) {
      wait_for_store_buffer();
      UNROLL for (int token = 0; token < TOKENS; token += STORE_STEP) {
        if (unsigned(token - first) < unsigned(params.store_tokens))
          stmatrix_trans(own + (token - first) * RESULT_BYTES, pairs[token / STORE_STEP]);
      }
      fence_proxy_async();
      sync_warpgroup();
      if (!p.y_is_aligned) {
        copy_store_buffer(tile.token + first, int(smaller(params.store_tokens, tile.tokens - first)), column);
      } else if (Block::IS_GROUPED && tile.tokens - first < params.store_tokens) {
        copy_pieces(tile.token + first, tile.tokens - first, column);
      } else if (thread == 0) {
        const bool is_whole = first + params.store_tokens <= TOKENS;
        tma_store(is_whole ? &params.y_map : &params.y_rest_map, tile.token + first, column, store_buffer);
      }
    }
  }

  // Narrows the tile to the tokens whose whole sums this consumer has. False if there are none.
  DEVICE bool add_splits(tile_acc &acc, work_tile &tile) {
    if constexpr (CAN_SPLIT) {
      if (is_split()) {
        first_stored = sm90_splits<Block>{block}.add(acc, tile);
        tile.tokens = int(smaller(tile.tokens, first_stored + params.store_tokens));
        return first_stored < tile.tokens;
      }
    }
    return true;
  }

  DEVICE int slab_row(int slab) const { return (block.warpgroup * OWN_SLABS + slab) * SLAB_ROWS; }

  // With a slab each, up's consumer hands its results to gate's. They pass in fp32, through its inbox or, in
  // a grouped product, its store buffer.
  DEVICE void gate_by_two(float (&results)[TOKENS / 2], bool is_up) const {
    const shared_address handed =
        4 * thread + (Block::IS_GROUPED ? block.store_buffers + block.store_buffer_bytes
                                        : sm90_splits<Block>{block}.inbox(1));
    // That memory may have held scales or sums. Only up's consumer must wait, but racecheck then reports
    // hazards.
    sync_threads(ALL_CONSUMERS_BARRIER, 2 * WARPGROUP);
    if (is_up) {
      UNROLL for (int at = 0; at < TOKENS / 2; at++) store_shared(handed + 4 * WARPGROUP * at, results[at]);
    }
    sync_threads(ALL_CONSUMERS_BARRIER, 2 * WARPGROUP);
    if (!is_up) {
      UNROLL for (int at = 0; at < TOKENS / 2; at++) results[at] *=
          load_shared<float>(handed + 4 * WARPGROUP * at);
    }
    sync_threads(ALL_CONSUMERS_BARRIER, 2 * WARPGROUP);
  }

  // A consumer with two slabs has gate and up in the same threads.
  DEVICE void store_tile(tile_results &results, const work_tile &tile) const {
    const bool is_gated = OWN_SLABS == 2 && p.is_gated;
    const bool is_gated_by_two = ROWS == 2 * SLAB_ROWS && (Block::IS_GROUPED || CAN_SPLIT) && p.is_gated;
    const bool is_up = is_gated_by_two && block.warpgroup == 1;
    UNROLL for (int slab = 0; slab < OWN_SLABS; slab++) {
      if (slab > 0 && !block.has_own_slab(tile, slab)) break;
      activate(results[slab], is_up ? THIN_IDENTITY : p.activation);
      if (slab == 0 && is_gated) {
        UNROLL for (int at = 0; at < TOKENS / 2; at++) results[0][at] *= results[OWN_SLABS - 1][at];
      }
      if (is_gated_by_two) gate_by_two(results[slab], is_up);
      if (is_up) break;
      store_slab(results[slab], y_column_of<ROWS>(p, tile.row + slab_row(slab)), tile);
      if (is_gated) break;
    }
  }

  // For a 16-bit x.
  template <class Multiply>
  DEVICE void finish_wide(work_tile tile, Multiply multiply) {
    constexpr bool HAS_ROOM =
        !F::IS_NARROW || OWN_SLABS * TOKENS < 320;  // for the terms, during the products
    row_terms<F> terms[OWN_SLABS];
    const auto load_terms = [&] {
      UNROLL for (int slab = 0; slab < OWN_SLABS; slab++) {
        const part_row first = locate<ROWS>(p, tile.row + slab_row(slab), tile.expert) + block.warp % 4 * 16;
        terms[slab].load_scales(first);
        if (p.has_bias) terms[slab].load_bias(first);
      }
    };
    if constexpr (HAS_ROOM) load_terms();
    tile_acc acc = {};
    multiply(acc);
    if (!add_splits(acc, tile)) return;
    if constexpr (!HAS_ROOM) load_terms();
    if (F::WIDENS || p.has_bias) {
      UNROLL for (int slab = 0; slab < OWN_SLABS; slab++) terms[slab].apply(p, acc[slab]);
    }
    store_tile(acc, tile);
  }

  // For an 8-bit x. A thread cannot hold all its scales through the products. So each holds those of two
  // tokens and of one row, and afterwards the warpgroup trades them through a store buffer.
  template <class Multiply>
  DEVICE void finish_8_bit(work_tile tile, Multiply multiply) {
    using two_floats = packet<float, 2>;
    two_floats token_scales;
    UNROLL for (int at = 0; at < 2; at++) {
      token_scales.at[at] =
          load_global(p.x_scale + smaller(tile.token + 2 * thread + at, p.tokens - 1) * p.x_scale_stride);
    }
    const part_row own =
        locate<ROWS>(p, tile.row + slab_row(0) + thread % (OWN_SLABS * SLAB_ROWS), tile.expert);
    const float row_scale = own.scale();
    const uint16_t bias = own.bias();
    tile_acc acc = {};
    multiply(acc);
    if (!add_splits(acc, tile)) return;

    wait_for_store_buffer();
    const shared_address of_tokens = store_buffer, of_rows = of_tokens + 8 * WARPGROUP;
    store_shared(of_tokens + 8 * thread, token_scales);
    store_shared(of_rows + 8 * thread, two_floats{{row_scale, F::widen_result(p, bias)}});
    sync_warpgroup();
    two_floats terms[OWN_SLABS][2];
    UNROLL for (int at = 0; at < 2 * OWN_SLABS; at++) {
      const int row = fragment_row_of(at / 2 * SLAB_ROWS + block.warp % 4 * 16, at % 2);
      terms[at / 2][at % 2] = load_shared<two_floats>(of_rows + 8 * row);
    }
    tile_results results;
    UNROLL for (int slab = 0; slab < OWN_SLABS; slab++) {
      UNROLL for (int at = 0; at < TOKENS / 2; at++) results[slab][at] = float(acc[slab][at]);
      pin_registers(results[slab]);
    }
    UNROLL for (int at = 0; at < TOKENS / 2; at++) {
      // The branch also keeps ptxas from spreading the work over more registers than there are.
      if (at % 16 == 0 && 2 * at >= tile.tokens) break;
      if (at % 4 == 0) token_scales = load_shared<two_floats>(of_tokens + 8 * (at + thread % 4));
      UNROLL for (int slab = 0; slab < OWN_SLABS; slab++) {
        const two_floats &term = terms[slab][at / 2 % 2];
        results[slab][at] = results[slab][at] * token_scales.at[at % 2] * term.at[0] + term.at[1];
      }
    }
    store_tile(results, tile);
  }

  // Loads the tile's scales and bias, calls multiply(acc) so that the main loop hides their latency, and
  // stores the result.
  template <class Multiply>
  DEVICE void compute(const work_tile &tile, Multiply multiply) {
    if constexpr (F::ROUNDS_X) {
      finish_8_bit(tile, multiply);
    } else {
      finish_wide(tile, multiply);
    }
  }

  // Each consumer thread calls these before its first tile and after its last.
  DEVICE void start() const {
    if (thread > 0) return;
    if (is_split()) sm90_splits<Block>{block}.start();
    if (p.y_is_aligned) prefetch_tensor_map(&params.y_map);
  }
  DEVICE void drain() const {
    if (thread == 0) tma_store_wait<0>();
  }

  // A cluster's barrier counts every thread, so the producers' warps must join the one in splits.cuh.
  DEVICE void join_as_producer() const {
    if (is_split()) sync_cluster_relaxed();
  }
};
