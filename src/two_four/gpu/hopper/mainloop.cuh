// The main loop of Hopper's kernel: producers fill the pipeline's stages through TMA, and consumers multiply
// them with wgmma.sp. It is told which tile to compute, and leaves the result in the accumulators.
#pragma once

#include "cuda/parts/pipeline.cuh"
#include "two_four/gpu/hopper/block.cuh"

template <class Block>
struct sm90_mainloop {
  using F = typename Block::format;
  using tile_acc = typename Block::tile_acc;
  static constexpr int TOKENS = Block::TOKENS, SLABS = Block::SLABS, OWN_SLABS = Block::OWN_SLABS;
  static constexpr int X_BYTES = Block::X_BYTES, WEIGHT_BYTES = Block::WEIGHT_BYTES;

  // What a step's products read from registers.
  struct step_registers {
    typename F::metadata metadata[OWN_SLABS];
    uint32_t values[OWN_SLABS][2][4];  // only for W8
  };

  const Block &block;
  const sm90_params &params = block.params;
  const linear_params &p = params.linear;
  pipeline stages = {block.barriers, params.stages};

  // Every thread of the block calls this first.
  DEVICE void start() const {
    if (thread_index() == 0)
      stages.init(SM90_PRODUCERS, Block::CONSUMERS * pipeline::releases_by_all(params.schedule.peers));
    sync_block();
    if (params.schedule.peers > 1) sync_cluster_relaxed();
  }

  // ---- The producers ----

  // Packed weights never change, so these loads start while the previous kernel is still writing x.
  DEVICE void load_weights(const work_tile &tile) {
    const char *from[SLABS];
    UNROLL for (int slab = 0; slab < SLABS; slab++) {
      // A tile that overhangs the weight repeats its last slab, and drops the results.
      int64_t slab_row = smaller(tile.row / SLAB_ROWS + slab, p.slab_rows - 1);
      from[slab] = p.weight + (slab_row * p.steps + tile.first_step) * F::BYTES;
    }
    KEEP_ROLLED for (int step = 0; step < tile.steps; step++, stages.advance()) {
      shared_address to = block.weight_stages + stages.stage * WEIGHT_BYTES,
                     full = stages.acquire(WEIGHT_BYTES);
      UNROLL for (int slab = 0; slab < SLABS; slab++) {
        tma_load_bytes(to + slab * F::BYTES, from[slab], F::BYTES, full);
        from[slab] += F::BYTES;
      }
    }
  }

  // Calls copy(destination, column, barrier) for each step, which must bring `tokens` rows to the stage.
  template <class Copy>
  DEVICE void for_each_x_step(const work_tile &tile, int tokens, Copy copy) {
    const int end = (tile.first_step + tile.steps) * SLAB_COLUMNS;
    KEEP_ROLLED for (int column = tile.first_step * SLAB_COLUMNS; column < end; column += SLAB_COLUMNS) {
      copy(block.x_stages + stages.stage * X_BYTES, column, stages.acquire(tokens * X_STEP_BYTES));
      stages.advance();
    }
  }

  // TMA is slow to fill rows with zeros, so a short last tile has a map of its own. The rest of its stage
  // holds leftovers, which only reach results that are dropped.
  DEVICE void load_x(const work_tile &tile) {
    const int tokens = int(smaller(TOKENS, p.tokens - tile.token));
    if (tokens == TOKENS && params.schedule.peers > 1) {
      const int skipped = tile.peer * (TOKENS / 2);
      for_each_x_step(tile, TOKENS, [&](shared_address to, int column, shared_address full) {
        tma_multicast(to + skipped * X_STEP_BYTES, &params.x_map, tile.token + skipped, column, full, 0b11);
      });
    } else {
      const tensor_map *map = tokens == TOKENS ? &params.x_map : &params.x_tail_map;
      for_each_x_step(tile, tokens, [&](shared_address to, int column, shared_address full) {
        tma_load(to, map, tile.token, column, full);
      });
    }
  }

  // Issuing a copy is slow enough to set the pace, so the weights and x have a producer each.
  template <class Scheduler>
  DEVICE void produce(int producer, const Scheduler &scheduler) {
    if (producer == 0) {
      scheduler.for_each_tile([&](const work_tile &tile) { load_weights(tile); });
      if (params.schedule.peers > 1) stages.wait_for_releases();
    } else {
      if (p.tokens >= TOKENS) prefetch_tensor_map(&params.x_map);
      if (p.tokens % TOKENS != 0) prefetch_tensor_map(&params.x_tail_map);
      wait_for_previous_kernel();
      scheduler.for_each_tile([&](const work_tile &tile) { load_x(tile); });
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
        wgmma_sparse_8_bit<F::PROMOTES && HALF == 0>(acc[slab], values, b, metadata);
      } else if constexpr (F::WIDENS) {
        wgmma_sparse_rs<typename F::number, HALF>(acc[slab], own.values[slab][HALF], b, metadata);
      } else {
        wgmma_sparse<typename F::number, HALF>(acc[slab], values, b, metadata);
      }
    }
  }

  DEVICE void start_products(tile_acc &acc, step_registers &own) const {
    shared_address slabs =
        block.weight_stages + stages.stage * WEIGHT_BYTES + block.warpgroup * OWN_SLABS * F::BYTES;
    uint64_t a = core_matrix_descriptor(slabs, CORE_BYTES, ROW_GROUP_BYTES);
    uint64_t b = swizzled_descriptor(block.x_stages + stages.stage * X_BYTES);
    stages.wait_until_full();
    UNROLL for (int slab = 0; slab < OWN_SLABS; slab++) {
      own.metadata[slab] = load_metadata<F>(slabs + slab * F::BYTES, block.thread);
      if constexpr (F::WIDENS) {
        F::widen_values(p, load_shared<packet<uint32_t, 4>>(slabs + slab * F::BYTES + 16 * block.thread),
                        own.values[slab]);
        UNROLL for (auto &half : own.values[slab]) pin_registers(half);
      }
      pin_registers(acc[slab]);
    }
    wgmma_fence();
    multiply_half<0>(acc, own, a, b);
    multiply_half<1>(acc, own, a, b);
    wgmma_commit();
  }

  // Starts a step's products and waits for the previous step's, whose stage is then free.
  DEVICE void multiply_step(tile_acc &acc, step_registers &own, int &previous) {
    start_products(acc, own);
    wgmma_wait<1>();
    if (previous >= 0) stages.release_by_all(previous, params.schedule.peers);
    previous = stages.stage;
    stages.advance();
  }

  // Each step starts from zero, and is then added in fp32. One consumer adds while the other multiplies.
  DEVICE void multiply_promoting(tile_acc &acc, const work_tile &tile) {
    tile_acc part = {};
    KEEP_ROLLED for (int left = tile.steps; left > 0; left--, stages.advance()) {
      step_registers own;
      start_products(part, own);
      wgmma_wait<0>();
      stages.release_by_all(stages.stage, params.schedule.peers);
      pin_registers(part[0]);
      UNROLL for (int at = 0; at < TOKENS / 2; at++) acc[0][at] += part[0][at];
    }
  }

  DEVICE void multiply(tile_acc &acc, const work_tile &tile) {
    static_assert(!F::PROMOTES || OWN_SLABS == 1, "two sets of accumulators fill the registers");
    if constexpr (F::PROMOTES) return multiply_promoting(acc, tile);
    step_registers even, odd;  // a step's registers are in use until the next step's wait
    int previous = -1;
    int left = tile.steps;
    do {
      multiply_step(acc, even, previous);
      if (--left == 0) break;
      multiply_step(acc, odd, previous);
    } while (--left > 0);
    wgmma_wait<0>();
    stages.release_by_all(previous, params.schedule.peers);
    UNROLL for (int slab = 0; slab < OWN_SLABS; slab++) pin_registers(acc[slab]);
  }
};
