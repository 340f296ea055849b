// The epilogue of Hopper's kernel: scales, bias, the reduction of split-K, the activation and the store.
//
// The accumulators hold the transpose of y. A consumer turns them with stmatrix into a store buffer,
// [token][64 rows], which TMA then writes out.
#pragma once

#include "two_four/gpu/epilogue.cuh"
#include "two_four/gpu/hopper/block.cuh"

template <class Block>
struct sm90_epilogue {
  using F = typename Block::format;
  static constexpr int ROWS = Block::ROWS, TOKENS = Block::TOKENS, CONSUMERS = Block::CONSUMERS,
                       OWN_SLABS = Block::OWN_SLABS;
  static constexpr int STORE_TOKENS = SM90_STORE_TOKENS(TOKENS), ALL_CONSUMERS_BARRIER = 1, OWN_BARRIERS = 2;
  using tile_acc = typename Block::tile_acc;
  using tile_results = float[OWN_SLABS][TOKENS / 2];
  static_assert(TOKENS % STORE_TOKENS == 0 && STORE_TOKENS * SLAB_ROWS * 2 <= STORE_BUFFER_BYTES);

  const Block &block;
  const sm90_params &params = block.params;
  const linear_params &p = params.linear;
  const int thread = block.thread;
  int store_buffer = 0;

  DEVICE shared_address next_store_buffer() const {
    return block.store_buffers + (2 * block.warpgroup + store_buffer) * STORE_BUFFER_BYTES;
  }

  // For a y that TMA cannot address.
  DEVICE void copy_store_buffer(shared_address from, int token, int first_row) const {
    int row = thread % SLAB_ROWS, count = int(smaller(STORE_TOKENS, p.tokens - token));
    if (first_row + row >= p.rows) return;
    uint16_t *to = p.y + token * p.y_token_stride + (first_row + row) * p.y_row_stride;
    KEEP_ROLLED for (int at = thread / SLAB_ROWS; at < count; at += WARPGROUP / SLAB_ROWS) {
      store_global(to + at * p.y_token_stride,
                   load_shared<uint16_t>(from + swizzled(at, row / 8) + row % 8 * 2));
    }
  }

  // Transposes a slab's results into the two store buffers in turn, so that one fills while the other leaves.
  DEVICE void store_slab(const float (&acc)[TOKENS / 2], int row, int first_token) {
    const int lane = thread % WARP, piece = block.warp % 4 * 2 + lane / 8 % 2;
    UNROLL for (int token = 0; token < TOKENS; token += STORE_TOKENS) {
      if (row >= p.rows || first_token + token >= p.tokens) break;
      shared_address box = next_store_buffer();
      store_buffer ^= 1;
      UNROLL for (int part = 0; part < STORE_TOKENS; part += 16) {
        uint32_t pairs[4];
        UNROLL for (int at = 0; at < 4; at++) {
          pairs[at] =
              F::round_results(p, acc[(token + part) / 2 + 2 * at], acc[(token + part) / 2 + 2 * at + 1]);
        }
        stmatrix_trans(box + swizzled(part + lane / 16 * 8 + lane % 8, piece), pairs);
      }
      fence_proxy_async();
      if (thread == 0) tma_store_wait<0>();  // frees the other store buffer for the next round
      sync_threads(OWN_BARRIERS + block.warpgroup, WARPGROUP);
      if (!p.y_is_aligned) {
        copy_store_buffer(box, first_token + token, row);
      } else if (thread == 0) {
        tma_store(&params.y_map, first_token + token, row, box);
      }
    }
  }

  // Each split leaves its accumulators where its stages were, then adds up its share of the tile in a fixed
  // order.
  DEVICE void add_splits(const tile_acc &acc, const work_tile &tile) const {
    constexpr int THREADS = CONSUMERS * WARPGROUP;
    sync_threads(ALL_CONSUMERS_BARRIER, THREADS);
    UNROLL for (int slab = 0; slab < OWN_SLABS; slab++) {
      store_partials<ROWS>(shared_base(), 0, fragment_row(slab), acc[slab]);
    }
    sync_cluster();
    constexpr int BATCH = ROWS * TOKENS / THREADS >= 32 ? 4 : 1;  // hides the trip across the cluster
    finish_partials<F, ROWS, TOKENS, BATCH>(
        p, tile.token, tile.row, tile.split * THREADS + thread_index(), params.schedule.splits * THREADS,
        [&](uint32_t offset) {
          four_acc<F> total = {};
          UNROLL for (int part = 0; part < SM90_MAX_SPLITS; part++) {
            bool exists = part < params.schedule.splits;
            auto bits = load_cluster(in_block(shared_base() + offset, exists ? part : 0), exists);
            accumulate(total, __builtin_bit_cast(four_acc<F>, bits));
          }
          return total;
        });
  }

  DEVICE int fragment_row(int slab) const {
    return (block.warpgroup * OWN_SLABS + slab) * SLAB_ROWS + block.warp % 4 * 16;
  }

  DEVICE void store_tile(tile_results &results, const work_tile &tile) {
    UNROLL for (int slab = 0; slab < OWN_SLABS; slab++) {
      activate(results[slab], p.activation);
      store_slab(results[slab], tile.row + (block.warpgroup * OWN_SLABS + slab) * SLAB_ROWS, tile.token);
    }
  }

  // For a 16-bit x.
  template <class Multiply>
  DEVICE void finish_wide(const work_tile &tile, Multiply multiply) {
    row_terms<F> terms[OWN_SLABS];
    UNROLL for (int slab = 0; slab < OWN_SLABS; slab++) {
      terms[slab].load(p, tile.row + fragment_row(slab), tile.split == 0);
    }
    tile_acc acc = {};
    multiply(acc);
    UNROLL for (int slab = 0; slab < OWN_SLABS; slab++) {
      if (F::WIDENS || p.bias) terms[slab].apply(p, acc[slab]);
    }
    if constexpr (SM90_CAN_SPLIT(ROWS, TOKENS)) {
      if (params.schedule.splits > 1) return add_splits(acc, tile);
    }
    store_tile(acc, tile);
  }

  // For an 8-bit x. A thread cannot hold all its scales through the products. So each holds those of two
  // tokens and of one row, and afterwards the warpgroup trades them through the idle store buffer.
  template <class Multiply>
  DEVICE void finish_8_bit(const work_tile &tile, Multiply multiply) {
    static_assert(OWN_SLABS == 1, "two slabs leave too few registers");
    using two_floats = packet<float, 2>;
    two_floats token_scales;
    UNROLL for (int at = 0; at < 2; at++) {
      token_scales.at[at] =
          load_global(p.x_scale + smaller(tile.token + 2 * thread + at, p.tokens - 1) * p.x_scale_stride);
    }
    const int64_t own_row = smaller(tile.row + block.warpgroup * SLAB_ROWS + thread % SLAB_ROWS, p.rows - 1);
    const float row_scale = load_global(p.scale + own_row);
    const uint16_t bias = p.bias ? load_global(p.bias + own_row * p.bias_stride) : 0;
    tile_acc acc = {};
    multiply(acc);
    if constexpr (SM90_CAN_SPLIT(ROWS, TOKENS)) {
      if (params.schedule.splits > 1) return add_splits(acc, tile);
    }

    const shared_address of_tokens = next_store_buffer(), of_rows = of_tokens + 8 * WARPGROUP;
    store_shared(of_tokens + 8 * thread, token_scales);
    store_shared(of_rows + 8 * thread, two_floats{{row_scale, F::widen_result(p, bias)}});
    sync_threads(OWN_BARRIERS + block.warpgroup, WARPGROUP);
    two_floats terms[2];
    UNROLL for (int half = 0; half < 2; half++) {
      terms[half] = load_shared<two_floats>(of_rows + 8 * fragment_row_of(block.warp % 4 * 16, half));
    }
    tile_results results;
    UNROLL for (int at = 0; at < TOKENS / 2; at++) {
      if (at % 4 == 0) token_scales = load_shared<two_floats>(of_tokens + 8 * (at + thread % 4));
      const two_floats &own = terms[at / 2 % 2];
      results[0][at] = float(acc[0][at]) * token_scales.at[at % 2] * own.at[0] + own.at[1];
    }
    sync_threads(OWN_BARRIERS + block.warpgroup, WARPGROUP);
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
    if (thread == 0 && p.y_is_aligned) prefetch_tensor_map(&params.y_map);
  }
  DEVICE void drain() const {
    if (thread == 0) tma_store_wait<0>();
  }

  // A cluster's barrier counts every thread, so the producers' warps must join the one in add_splits.
  DEVICE void join_as_producer() const {
    if (params.schedule.splits > 1) sync_cluster();
  }
};
