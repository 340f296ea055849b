// 2:4 linear on Hopper. Two threads feed a ring of stages through TMA, and consumer warpgroups
// drain it with wgmma.sp. Blocks are persistent, so the next tile's loads overlap this tile's store.
// sm90_params says what the blocks of a cluster share.
#pragma once

#include "cuda/parts/pipeline.cuh"
#include "cuda/parts/tile_order.cuh"
#include "two_four/gpu/epilogue.cuh"

template <class F, int ROWS, int TOKENS>
struct sm90_linear_kernel {
  static constexpr int SLABS = ROWS / SLAB_ROWS, CONSUMERS = SM90_CONSUMERS(ROWS),
                       OWN_SLABS = SLABS / CONSUMERS;
  static constexpr int X_BYTES = TOKENS * X_STEP_BYTES, WEIGHT_BYTES = SLABS * F::BYTES;
  static constexpr int STORE_TOKENS = SM90_STORE_TOKENS(TOKENS);
  static constexpr int ALL_CONSUMERS_BARRIER = 1, OWN_BARRIERS = 2;
  using tile_acc = typename F::acc_type[OWN_SLABS][TOKENS / 2];
  using tile_results = float[OWN_SLABS][TOKENS / 2];

  // What a step's products read from registers.
  struct step_registers {
    typename F::metadata metadata[OWN_SLABS];
    uint32_t values[OWN_SLABS][2][4];  // only for W8
  };

  const sm90_params &params;
  const linear_params &p = params.linear;

  // Shared memory, with what must be aligned to 1024 bytes first.
  const shared_address x_stages = shared_base();
  const shared_address store_buffers = x_stages + params.stages * X_BYTES;
  const shared_address weight_stages = store_buffers + CONSUMERS * 2 * STORE_BUFFER_BYTES;
  pipeline stages = {weight_stages + params.stages * WEIGHT_BYTES, params.stages};

  // This block's part in its cluster.
  const int cluster = params.peers * params.splits, rank = block_index() % cluster;
  const int peer = rank % params.peers, split = rank / params.peers;
  const int first_step = p.steps * split / params.splits;
  const int steps = p.steps * (split + 1) / params.splits - first_step;

  // The shuffle tells the compiler that a warp agrees on the role.
  const int warp = shuffle(thread_index() / WARP, 0), warpgroup = warp / 4,
            thread = thread_index() % WARPGROUP;
  int store_buffer = 0;

  // Calls visit(first row, first token).
  template <class Visit>
  DEVICE void for_each_tile(Visit visit) const {
    int stride = grid_blocks() / cluster;
    for (int tile = block_index() / cluster; tile < params.row_tiles * params.token_tiles; tile += stride) {
      tile_place place = place_in_bands(tile, params.row_tiles, params.token_tiles, params.band);
      visit((place.row * params.peers + peer) * ROWS, place.column * TOKENS);
    }
  }

  // ---- The producers. Issuing a copy is slow enough to set the pace, so weights and x have a warp each.
  // ----

  // Packed weights never change, so these loads start while the previous kernel is still writing x.
  DEVICE void load_weights(int row) {
    const char *from[SLABS];
    UNROLL for (int slab = 0; slab < SLABS; slab++) {
      // A tile that overhangs the weight repeats its last slab, and drops the results.
      int64_t slab_row = smaller(row / SLAB_ROWS + slab, p.slab_rows - 1);
      from[slab] = p.weight + (slab_row * p.steps + first_step) * F::BYTES;
    }
    KEEP_ROLLED for (int step = 0; step < steps; step++, stages.advance()) {
      shared_address to = weight_stages + stages.stage * WEIGHT_BYTES, full = stages.acquire(WEIGHT_BYTES);
      UNROLL for (int slab = 0; slab < SLABS; slab++) {
        tma_load_bytes(to + slab * F::BYTES, from[slab], F::BYTES, full);
        from[slab] += F::BYTES;
      }
    }
  }

  // Calls copy(destination, column, barrier) for each step, which must bring `tokens` rows to the stage.
  template <class Copy>
  DEVICE void for_each_x_step(int tokens, Copy copy) {
    const int end = (first_step + steps) * SLAB_COLUMNS;
    KEEP_ROLLED for (int column = first_step * SLAB_COLUMNS; column < end; column += SLAB_COLUMNS) {
      copy(x_stages + stages.stage * X_BYTES, column, stages.acquire(tokens * X_STEP_BYTES));
      stages.advance();
    }
  }

  // TMA is slow to fill rows with zeros, so a short last tile has a map of its own. The rest of
  // its stage holds leftovers, which only reach results that are dropped.
  DEVICE void load_x(int token) {
    const int tokens = int(smaller(TOKENS, p.tokens - token));
    if (tokens == TOKENS && params.peers > 1) {
      const int skipped = peer * (TOKENS / 2);
      for_each_x_step(TOKENS, [&](shared_address to, int column, shared_address full) {
        tma_multicast(to + skipped * X_STEP_BYTES, &params.x_map, token + skipped, column, full, 0b11);
      });
    } else {
      const tensor_map *map = tokens == TOKENS ? &params.x_map : &params.x_tail_map;
      for_each_x_step(tokens, [&](shared_address to, int column, shared_address full) {
        tma_load(to, map, token, column, full);
      });
    }
  }

  DEVICE void load(int producer) {
    if (producer == 0) {
      for_each_tile([&](int row, int) { load_weights(row); });
      if (params.peers > 1) stages.wait_for_releases();
    } else {
      if (p.tokens >= TOKENS) prefetch_tensor_map(&params.x_map);
      if (p.tokens % TOKENS != 0) prefetch_tensor_map(&params.x_tail_map);
      wait_for_previous_kernel();
      for_each_tile([&](int, int token) { load_x(token); });
    }
  }

  // ---- The consumers ----

  // `a` describes this warpgroup's first slab, and `b` the step's x.
  template <int HALF>
  static DEVICE void multiply_half(tile_acc &acc, const step_registers &own, uint64_t a, uint64_t b) {
    b = advance_descriptor(b, HALF * X_STEP_BYTES / 2);
    UNROLL for (int slab = 0; slab < OWN_SLABS; slab++) {
      const uint32_t &metadata = own.metadata[slab].at[HALF % F::METADATA_WORDS];
      uint64_t values = advance_descriptor(a, slab * F::BYTES + HALF * 2 * CORE_BYTES);
      if constexpr (F::ROUNDS_X) {
        wgmma_sparse_8_bit(acc[slab], values, b, metadata);
      } else if constexpr (F::WIDENS) {
        wgmma_sparse_rs<typename F::number, HALF>(acc[slab], own.values[slab][HALF], b, metadata);
      } else {
        wgmma_sparse<typename F::number, HALF>(acc[slab], values, b, metadata);
      }
    }
  }

  // Starts a step's products and waits for the previous step's, whose stage is then free.
  DEVICE void multiply_step(tile_acc &acc, step_registers &own, int &previous) {
    shared_address slabs = weight_stages + stages.stage * WEIGHT_BYTES + warpgroup * OWN_SLABS * F::BYTES;
    uint64_t a = core_matrix_descriptor(slabs, CORE_BYTES, ROW_GROUP_BYTES);
    uint64_t b = swizzled_descriptor(x_stages + stages.stage * X_BYTES);
    stages.wait_until_full();
    UNROLL for (int slab = 0; slab < OWN_SLABS; slab++) {
      own.metadata[slab] = load_metadata<F>(slabs + slab * F::BYTES, thread);
      if constexpr (F::WIDENS) {
        F::widen_values(p, load_shared<packet<uint32_t, 4>>(slabs + slab * F::BYTES + 16 * thread),
                        own.values[slab]);
        UNROLL for (auto &half : own.values[slab]) pin_registers(half);
      }
      pin_registers(acc[slab]);
    }
    wgmma_fence();
    multiply_half<0>(acc, own, a, b);
    multiply_half<1>(acc, own, a, b);
    wgmma_commit();
    wgmma_wait<1>();
    if (previous >= 0) stages.release_by_all(previous, params.peers);
    previous = stages.stage;
    stages.advance();
  }

  DEVICE void multiply(tile_acc &acc) {
    step_registers even, odd;  // a step's registers are in use until the next step's wait
    int previous = -1;
    int left = steps;
    do {
      multiply_step(acc, even, previous);
      if (--left == 0) break;
      multiply_step(acc, odd, previous);
    } while (--left > 0);
    wgmma_wait<0>();
    stages.release_by_all(previous, params.peers);
    UNROLL for (int slab = 0; slab < OWN_SLABS; slab++) pin_registers(acc[slab]);
  }

  DEVICE shared_address next_store_buffer() const {
    return store_buffers + (2 * warpgroup + store_buffer) * STORE_BUFFER_BYTES;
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
    const int lane = thread % WARP, piece = warp % 4 * 2 + lane / 8 % 2;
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
      sync_threads(OWN_BARRIERS + warpgroup, WARPGROUP);
      if (!p.y_is_aligned) {
        copy_store_buffer(box, first_token + token, row);
      } else if (thread == 0) {
        tma_store(&params.y_map, first_token + token, row, box);
      }
    }
  }

  // Each split leaves its accumulators where its stages were, then adds up its share of the tile in a fixed
  // order.
  DEVICE void add_splits(const tile_acc &acc, int row, int token) const {
    constexpr int THREADS = CONSUMERS * WARPGROUP;
    sync_threads(ALL_CONSUMERS_BARRIER, THREADS);
    UNROLL for (int slab = 0; slab < OWN_SLABS; slab++) {
      store_partials<ROWS>(shared_base(), 0, fragment_row(slab), acc[slab]);
    }
    sync_cluster();
    constexpr int BATCH = ROWS * TOKENS / THREADS >= 32 ? 4 : 1;  // hides the trip across the cluster
    finish_partials<F, ROWS, TOKENS, BATCH>(
        p, token, row, split * THREADS + thread_index(), params.splits * THREADS, [&](uint32_t offset) {
          four_acc<F> total = {};
          UNROLL for (int part = 0; part < SM90_MAX_SPLITS; part++) {
            bool exists = part < params.splits;
            auto bits = load_cluster(in_block(shared_base() + offset, exists ? part : 0), exists);
            accumulate(total, __builtin_bit_cast(four_acc<F>, bits));
          }
          return total;
        });
  }

  DEVICE int fragment_row(int slab) const {
    return (warpgroup * OWN_SLABS + slab) * SLAB_ROWS + warp % 4 * 16;
  }

  DEVICE void store_tile(tile_results &results, int row, int token) {
    UNROLL for (int slab = 0; slab < OWN_SLABS; slab++) {
      activate(results[slab], p.activation);
      store_slab(results[slab], row + (warpgroup * OWN_SLABS + slab) * SLAB_ROWS, token);
    }
  }

  // For a 16-bit x.
  DEVICE void compute_tile(int row, int token) {
    row_terms<F> terms[OWN_SLABS];
    UNROLL for (int slab = 0; slab < OWN_SLABS; slab++) {
      terms[slab].load(p, row + fragment_row(slab), split == 0);
    }
    tile_acc acc = {};
    multiply(acc);
    UNROLL for (int slab = 0; slab < OWN_SLABS; slab++) {
      if (F::WIDENS || p.bias) terms[slab].apply(p, acc[slab]);
    }
    if constexpr (SM90_CAN_SPLIT(ROWS, TOKENS)) {
      if (params.splits > 1) return add_splits(acc, row, token);
    }
    store_tile(acc, row, token);
  }

  // For an 8-bit x. A thread cannot hold all its scales through the products. So each holds those of two
  // tokens and of one row, and afterwards the warpgroup trades them through the idle store buffer.
  DEVICE void compute_rounded_tile(int row, int token) {
    static_assert(OWN_SLABS == 1, "two slabs leave too few registers");
    using two_floats = packet<float, 2>;
    two_floats token_scales;
    UNROLL for (int at = 0; at < 2; at++) {
      token_scales.at[at] =
          load_global(p.x_scale + smaller(token + 2 * thread + at, p.tokens - 1) * p.x_scale_stride);
    }
    const int64_t own_row = smaller(row + warpgroup * SLAB_ROWS + thread % SLAB_ROWS, p.rows - 1);
    const float row_scale = load_global(p.scale + own_row);
    const uint16_t bias = p.bias ? load_global(p.bias + own_row * p.bias_stride) : 0;
    tile_acc acc = {};
    multiply(acc);
    if constexpr (SM90_CAN_SPLIT(ROWS, TOKENS)) {
      if (params.splits > 1) return add_splits(acc, row, token);
    }

    const shared_address of_tokens = next_store_buffer(), of_rows = of_tokens + 8 * WARPGROUP;
    store_shared(of_tokens + 8 * thread, token_scales);
    store_shared(of_rows + 8 * thread, two_floats{{row_scale, F::widen_result(p, bias)}});
    sync_threads(OWN_BARRIERS + warpgroup, WARPGROUP);
    two_floats terms[2];
    UNROLL for (int half = 0; half < 2; half++) {
      terms[half] = load_shared<two_floats>(of_rows + 8 * fragment_row_of(warp % 4 * 16, half));
    }
    tile_results results;
    UNROLL for (int at = 0; at < TOKENS / 2; at++) {
      if (at % 4 == 0) token_scales = load_shared<two_floats>(of_tokens + 8 * (at + thread % 4));
      const two_floats &own = terms[at / 2 % 2];
      results[0][at] = float(acc[0][at]) * token_scales.at[at % 2] * own.at[0] + own.at[1];
    }
    sync_threads(OWN_BARRIERS + warpgroup, WARPGROUP);
    store_tile(results, row, token);
  }

  DEVICE void run() {
    allow_next_kernel();
    if (thread_index() == 0) stages.init(SM90_PRODUCERS, CONSUMERS * pipeline::releases_by_all(params.peers));
    sync_block();
    if (params.peers > 1) sync_cluster_relaxed();

    if (warpgroup == CONSUMERS) {
      if constexpr (SM90_MOVES_REGISTERS(ROWS, TOKENS)) shrink_registers<CONSUMERS == 2 ? 40 : 56>();
      if (warp % 4 < SM90_PRODUCERS && elect_one()) load(warp % 4);
      sync_warp();
      if (params.splits > 1) sync_cluster();  // its share of the one in add_splits
    } else {
      if constexpr (SM90_MOVES_REGISTERS(ROWS, TOKENS)) grow_registers<CONSUMERS == 2 ? 232 : 152>();
      if (thread == 0 && p.y_is_aligned) prefetch_tensor_map(&params.y_map);
      wait_for_previous_kernel();
      for_each_tile([&](int row, int token) {
        if constexpr (F::ROUNDS_X) {
          compute_rounded_tile(row, token);
        } else {
          compute_tile(row, token);
        }
      });
      if (thread == 0) tma_store_wait<0>();
    }
    if (cluster > 1) sync_cluster_relaxed();  // others may still use this block's shared memory
  }
};

#define SM90_LINEAR_KERNEL(F, rows, tokens)                                                          \
  KERNEL(sm90_two_four_linear_##rows##x##tokens##_##F, sm90_params, SM90_THREADS(rows, tokens), 1) { \
    sm90_linear_kernel<formats::F, rows, tokens>{params}.run();                                      \
  }
