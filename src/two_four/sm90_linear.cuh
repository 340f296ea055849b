// 2:4 linear on Hopper. One thread feeds a ring of stages through the copy engine, and consumer warpgroups
// drain it with wgmma.sp. Blocks are persistent, so the next tile's loads overlap this tile's store.
// sm90_params says what the blocks of a cluster share.
#pragma once

#include "cuda/device/ptx/wgmma.cuh"
#include "cuda/device/ring.cuh"
#include "cuda/device/tile_order.cuh"
#include "two_four/epilogue.cuh"

template <class T, int ROWS, int TOKENS, int CONSUMERS>
struct sm90_linear_kernel {
  static constexpr int SLABS = ROWS / SLAB_ROWS, OWN_SLABS = SLABS / CONSUMERS;
  static constexpr int X_BYTES = TOKENS * X_STEP_BYTES, WEIGHT_BYTES = SLABS * SLAB_BYTES;
  static constexpr int STORE_TOKENS = SM90_STORE_TOKENS(TOKENS);
  static constexpr int ALL_CONSUMERS_BARRIER = 1, OWN_BARRIERS = 2;
  using tile_sums = float[OWN_SLABS][TOKENS / 2];

  const sm90_params &params;
  const linear_params &p = params.linear;

  // Shared memory, with what must be aligned to 1024 bytes first.
  const shared_address x_stages = shared_base();
  const shared_address outboxes = x_stages + params.stages * X_BYTES;
  const shared_address weight_stages = outboxes + CONSUMERS * 2 * OUTBOX_BYTES;
  ring stages = {weight_stages + params.stages * WEIGHT_BYTES, params.stages};

  // This block's part in its cluster.
  const int peers = params.row_peers * params.token_peers, cluster = peers * params.splits;
  const int rank = block_index() % cluster, split = rank / peers, first_peer = split * peers;
  const int row_peer = rank % params.row_peers, token_peer = rank % peers / params.row_peers;
  const int first_step = p.steps * split / params.splits;
  const int steps = p.steps * (split + 1) / params.splits - first_step;

  // The shuffle tells the compiler that a warp agrees on the role.
  const int warp = shuffle(thread_index() / WARP, 0), warpgroup = warp / 4,
            thread = thread_index() % WARPGROUP;
  int outbox = 0;

  // Calls visit(first row, first token, is this the block's first tile).
  template <class Visit>
  DEVICE void for_each_tile(Visit visit) const {
    int first = block_index() / cluster, stride = grid_blocks() / cluster;
    for (int tile = first; tile < params.row_tiles * params.token_tiles; tile += stride) {
      tile_place place = place_in_bands(tile, params.row_tiles, params.token_tiles, params.band);
      visit((place.row * params.row_peers + row_peer) * ROWS,
            (place.column * params.token_peers + token_peer) * TOKENS, tile == first);
    }
  }

  // ---- The loader ----

  // A tile that overhangs the weight repeats its last slab, and drops the results.
  DEVICE void load_weights(const char *from, int slabs_left, int stage) const {
    UNROLL for (int slab = 0; slab < SLABS; slab++) {
      shared_address to = weight_stages + stage * WEIGHT_BYTES + slab * SLAB_BYTES;
      if (params.token_peers == 1) {
        bulk_load(to, from, SLAB_BYTES, stages.full(stage));
      } else if (slab % 2 == token_peer) {
        bulk_multicast(to, from, SLAB_BYTES, stages.full(stage),
                       (1 | 1 << params.row_peers) << (first_peer + row_peer));
      }
      if (slab + 1 < slabs_left) from += int64_t(p.steps) * SLAB_BYTES;
    }
  }

  DEVICE void load_x(int token, int step, int stage) const {
    shared_address to = x_stages + stage * X_BYTES;
    int column = (first_step + step) * SLAB_COLUMNS;
    if (params.row_peers == 1) {
      tensor_load(to, &params.x_map, token, column, stages.full(stage));
    } else {
      int skipped = row_peer * (TOKENS / params.row_peers);
      tensor_multicast(to + skipped * X_STEP_BYTES, &params.x_map, token + skipped, column,
                       stages.full(stage), ((1 << params.row_peers) - 1) << (rank - row_peer));
    }
  }

  DEVICE void load_tile(int row, int token, bool is_first) {
    const int slabs_left = p.slab_rows - row / SLAB_ROWS;
    const char *from =
        p.weight + (smaller(row / SLAB_ROWS, p.slab_rows - 1) * p.steps + first_step) * SLAB_BYTES;
    int step = 0;
    if (is_first) {
      // Packed weights never change, so they can fill the ring while the previous kernel is still writing x.
      KEEP_ROLLED for (; step < steps && step < params.stages; step++, from += SLAB_BYTES, stages.advance()) {
        stages.claim(X_BYTES + WEIGHT_BYTES);
        load_weights(from, slabs_left, step);
      }
      int ahead = int(smaller(p.prefetch_steps, steps - step));
      KEEP_ROLLED for (int slab = 0; slab < SLABS && slab < slabs_left && ahead > 0; slab++) {
        prefetch_to_l2(from + int64_t(slab) * p.steps * SLAB_BYTES, ahead * SLAB_BYTES);
      }
      wait_for_previous_kernel();
      KEEP_ROLLED for (int early = 0; early < step; early++) load_x(token, early, early);
    }
    KEEP_ROLLED for (; step < steps; step++, from += SLAB_BYTES, stages.advance()) {
      stages.claim(X_BYTES + WEIGHT_BYTES);
      load_weights(from, slabs_left, stages.stage);
      load_x(token, step, stages.stage);
    }
  }

  // ---- The consumers ----

  DEVICE void release(int stage) const {
    if (thread < peers) barrier_arrive_remote(in_block(stages.empty(stage), first_peer + thread));
  }

  // Starts a step's products and waits for the previous step's, whose stage is then free.
  DEVICE void multiply_step(tile_sums &sums, uint32_t (&positions)[OWN_SLABS], int &previous) {
    shared_address slabs = weight_stages + stages.stage * WEIGHT_BYTES + warpgroup * OWN_SLABS * SLAB_BYTES;
    uint64_t a = core_matrix_descriptor(slabs, CORE_BYTES, ROW_GROUP_BYTES);
    uint64_t b = swizzled_descriptor(x_stages + stages.stage * X_BYTES);
    stages.wait_until_full();
    UNROLL for (int slab = 0; slab < OWN_SLABS; slab++) {
      positions[slab] = load_shared<uint32_t>(slabs + slab * SLAB_BYTES + SLAB_VALUE_BYTES + 4 * thread);
      pin_sums(sums[slab]);
    }
    wgmma_begin();
    UNROLL for (int slab = 0; slab < OWN_SLABS; slab++) {
      wgmma_sparse<T, 0>(sums[slab], advance_descriptor(a, slab * SLAB_BYTES), b, positions[slab]);
    }
    UNROLL for (int slab = 0; slab < OWN_SLABS; slab++) {
      wgmma_sparse<T, 1>(sums[slab], advance_descriptor(a, slab * SLAB_BYTES + 2 * CORE_BYTES),
                         advance_descriptor(b, X_STEP_BYTES / 2), positions[slab]);
    }
    wgmma_commit();
    wgmma_wait<1>();
    if (previous >= 0) release(previous);
    previous = stages.stage;
    stages.advance();
  }

  DEVICE void multiply(tile_sums &sums) {
    uint32_t even[OWN_SLABS], odd[OWN_SLABS];  // a step's positions are in use until the next step's wait
    int previous = -1;
    int left = steps;
    do {
      multiply_step(sums, even, previous);
      if (--left == 0) break;
      multiply_step(sums, odd, previous);
    } while (--left > 0);
    wgmma_wait<0>();
    release(previous);
    UNROLL for (int slab = 0; slab < OWN_SLABS; slab++) pin_sums(sums[slab]);
  }

  // For a y that the copy engine cannot address.
  DEVICE void copy_outbox(shared_address from, int token, int first_row) const {
    int row = thread % SLAB_ROWS, count = int(smaller(STORE_TOKENS, p.tokens - token));
    if (first_row + row >= p.rows) return;
    uint16_t *to = p.y + token * p.y_token_stride + (first_row + row) * p.y_row_stride;
    KEEP_ROLLED for (int at = thread / SLAB_ROWS; at < count; at += WARPGROUP / SLAB_ROWS) {
      store_global(to + at * p.y_token_stride,
                   load_shared<uint16_t>(from + swizzled(at, row / 8) + row % 8 * 2));
    }
  }

  // Transposes a slab's results into the two outboxes in turn, so that one fills while the other leaves.
  DEVICE void store_slab(const float (&sums)[TOKENS / 2], int row, int first_token) {
    const int lane = thread % WARP, piece = warp % 4 * 2 + lane / 8 % 2;
    UNROLL for (int token = 0; token < TOKENS; token += STORE_TOKENS) {
      if (row >= p.rows || first_token + token >= p.tokens) break;
      shared_address box = outboxes + (2 * warpgroup + outbox) * OUTBOX_BYTES;
      outbox ^= 1;
      UNROLL for (int part = 0; part < STORE_TOKENS; part += 16) {
        uint32_t pairs[4];
        UNROLL for (int at = 0; at < 4; at++) {
          pairs[at] = round_pair<T>(sums[(token + part) / 2 + 2 * at], sums[(token + part) / 2 + 2 * at + 1]);
        }
        store_matrices_transposed(box + swizzled(part + lane / 16 * 8 + lane % 8, piece), pairs);
      }
      publish_shared_writes();
      if (thread == 0) wait_for_store_reads<0>();  // frees the other outbox for the next round
      sync_threads(OWN_BARRIERS + warpgroup, WARPGROUP);
      if (!p.y_is_aligned) {
        copy_outbox(box, first_token + token, row);
      } else if (thread == 0) {
        tensor_store(&params.y_map, first_token + token, row, box);
      }
    }
  }

  // Each split leaves its sums where its stages were, then adds up its share of the tile in a fixed order.
  DEVICE void add_splits(const tile_sums &sums, int row, int token) const {
    constexpr int THREADS = CONSUMERS * WARPGROUP;
    sync_threads(ALL_CONSUMERS_BARRIER, THREADS);
    UNROLL for (int slab = 0; slab < OWN_SLABS; slab++) {
      store_partials<ROWS>(shared_base(), 0, fragment_row(slab), sums[slab]);
    }
    sync_cluster();
    finish_partials<T, ROWS, TOKENS>(
        p, token, row, split * THREADS + thread_index(), params.splits * THREADS, [&](uint32_t offset) {
          four_sums total = {};
          KEEP_ROLLED for (int first = 0; first < params.splits; first += 4) {
            four_sums parts[4] = {};  // loaded together, since each takes a trip across the cluster
            UNROLL for (int at = 0; at < 4; at++) {
              int from = rank - first_peer + (first + at) * peers;
              if (from < cluster) parts[at] = load_cluster(in_block(shared_base() + offset, from));
            }
            UNROLL for (const four_sums &part : parts) accumulate(total, part);
          }
          return total;
        });
  }

  DEVICE int fragment_row(int slab) const {
    return (warpgroup * OWN_SLABS + slab) * SLAB_ROWS + warp % 4 * 16;
  }

  DEVICE void compute_tile(int row, int token) {
    fragment_bias bias[OWN_SLABS];
    UNROLL for (int slab = 0; slab < OWN_SLABS; slab++) {
      if (split == 0) bias[slab].load(p, row + fragment_row(slab));
    }
    tile_sums sums = {};
    multiply(sums);
    UNROLL for (int slab = 0; slab < OWN_SLABS; slab++) {
      if (p.bias) bias[slab].template add_to<T>(sums[slab]);
    }
    if constexpr (SM90_CAN_SPLIT(ROWS, TOKENS)) {
      if (params.splits > 1) return add_splits(sums, row, token);
    }
    UNROLL for (int slab = 0; slab < OWN_SLABS; slab++) {
      activate(sums[slab], p.activation);
      store_slab(sums[slab], row + (warpgroup * OWN_SLABS + slab) * SLAB_ROWS, token);
    }
  }

  DEVICE void run() {
    allow_next_kernel();
    if (thread_index() == CONSUMERS * WARPGROUP) {
      prefetch_map(&params.x_map);
      stages.init(CONSUMERS * peers);
    }
    sync_block();
    if (peers > 1) sync_cluster_relaxed();

    if (warpgroup == CONSUMERS) {
      if constexpr (SM90_MOVES_REGISTERS(ROWS, TOKENS)) shrink_registers<CONSUMERS == 2 ? 40 : 56>();
      if (warp % 4 == 0 && elect_one()) {
        for_each_tile([&](int row, int token, bool is_first) { load_tile(row, token, is_first); });
      }
      sync_warp();
      if (params.splits > 1) sync_cluster();  // its share of the one in add_splits
    } else {
      if constexpr (SM90_MOVES_REGISTERS(ROWS, TOKENS)) grow_registers<CONSUMERS == 2 ? 232 : 152>();
      if (thread == 0 && p.y_is_aligned) prefetch_map(&params.y_map);
      wait_for_previous_kernel();
      for_each_tile([&](int row, int token, bool) { compute_tile(row, token); });
      if (thread == 0) wait_for_store_reads<0>();
    }
    if (cluster > 1) sync_cluster_relaxed();  // others may still use this block's shared memory
  }
};

#define SM90_LINEAR_KERNEL(T, rows, tokens, consumers)                                                     \
  KERNEL(sm90_two_four_linear_##rows##x##tokens##_##T, sm90_params, SM90_THREADS(rows, tokens, consumers), \
         SM90_BLOCKS_PER_SM(rows, tokens)) {                                                               \
    sm90_linear_kernel<T, rows, tokens, consumers>{params}.run();                                          \
  }
