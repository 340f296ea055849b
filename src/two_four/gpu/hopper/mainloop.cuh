// The main loop of Hopper's kernel: producers fill the pipeline's stages through TMA, and consumers multiply
// them with wgmma.sp. It is told which tile to compute, and leaves the result in the accumulators.
#pragma once

#include "cuda/parts/pipeline.cuh"
#include "two_four/gpu/hopper/block.cuh"
#include "two_four/gpu/parts.cuh"

template <class Block>
struct sm90_mainloop {
  using F = typename Block::format;
  using tile_acc = typename Block::tile_acc;
  static constexpr int TOKENS = Block::TOKENS, SLABS = Block::SLABS, OWN_SLABS = Block::OWN_SLABS;
  static constexpr int DEPTH = Block::DEPTH, STRIP_BYTES = Block::STRIP_BYTES,
                       WEIGHT_BYTES = Block::WEIGHT_BYTES;

  // What a step's products read from registers.
  struct step_registers {
    typename F::metadata metadata[DEPTH][OWN_SLABS];
    uint32_t values[DEPTH][OWN_SLABS][2][4];  // only for W8
  };

  const Block &block;
  const sm90_params &params = block.params;
  const linear_params &p = params.linear;
  const tile_schedule &plan = params.schedule;
  pipeline stages = {block.barriers, params.stages, 0, 0, block.rank};

  // Every thread of the block calls this first.
  DEVICE void start() const {
    if (thread_index() == 0)
      stages.init(SM90_PRODUCERS, Block::CONSUMERS * pipeline::releases_by_all(block.peers));
    sync_block();
    if (block.peers > 1) sync_cluster_relaxed();
  }

  DEVICE shared_address x_stage() const { return block.x_stages + stages.stage * DEPTH * Block::X_BYTES; }
  DEVICE shared_address weight_stage() const { return block.weight_stages + stages.stage * WEIGHT_BYTES; }

  // ---- The producers ----

  // For a multicast: this block, and the one whose rank differs in `bit`.
  DEVICE uint16_t with_peer(int bit) const { return uint16_t(1 << block.rank | 1 << (block.rank ^ bit)); }

  // Calls copy(destination, source, barrier) for COUNT slabs of each step, from `first` on.
  template <int COUNT, class Copy>
  DEVICE void for_each_strip(const work_tile &tile, int first, Copy copy) {
    const char *from[COUNT];
    UNROLL for (int at = 0; at < COUNT; at++) {
      const part_row row = locate<Block::ROWS>(p, tile.row + (first + at) * SLAB_ROWS);
      from[at] = row.slab<F>(p) + int64_t(tile.first_step) * STRIP_BYTES;
    }
    KEEP_ROLLED for (int step = 0; step < tile.steps; step++, stages.advance()) {
      const shared_address to = weight_stage() + first * STRIP_BYTES, full = stages.acquire(WEIGHT_BYTES);
      UNROLL for (int at = 0; at < COUNT; at++) {
        copy(to + at * STRIP_BYTES, from[at], full);
        from[at] += STRIP_BYTES;
      }
    }
  }

  // Packed weights never change, so these loads start while the previous kernel is still writing x.
  DEVICE void load_weights(const work_tile &tile) {
    if constexpr (SLABS % 2 == 0) {
      if (plan.token_peers > 1) {
        const uint16_t both = with_peer(plan.row_peers);
        return for_each_strip<SLABS / 2>(tile, block.rank & plan.row_peers ? SLABS / 2 : 0,
                                         [&](shared_address to, const char *from, shared_address full) {
                                           tma_multicast_bytes(to, from, STRIP_BYTES, full, both);
                                         });
      }
    }
    for_each_strip<SLABS>(tile, 0, [](shared_address to, const char *from, shared_address full) {
      tma_load_bytes(to, from, STRIP_BYTES, full);
    });
  }

  // Calls copy(destination, column, barrier) for each slab's columns, which must bring the tile's tokens.
  template <class Copy>
  DEVICE void for_each_x_step(const work_tile &tile, Copy copy) {
    int column = tile.first_step * DEPTH * SLAB_COLUMNS;
    KEEP_ROLLED for (int step = 0; step < tile.steps; step++, stages.advance()) {
      const shared_address full = stages.acquire(DEPTH * tile.tokens * X_STEP_BYTES);
      UNROLL for (int at = 0; at < DEPTH; at++, column += SLAB_COLUMNS) {
        copy(x_stage() + at * Block::X_BYTES, column, full);
      }
    }
  }

  // TMA is slow to fill rows with zeros, so a short last tile has a map of its own. The rest of its stage
  // holds leftovers, which only reach results that are dropped.
  DEVICE void load_x(const work_tile &tile) {
    if (tile.tokens == TOKENS && plan.row_peers > 1) {
      const int skipped = block.rank % 2 * (TOKENS / 2);
      const uint16_t both = with_peer(1);
      for_each_x_step(tile, [&](shared_address to, int column, shared_address full) {
        tma_multicast(to + skipped * X_STEP_BYTES, &params.x_map, tile.token + skipped, column, full, both);
      });
    } else {
      const tensor_map *map = tile.tokens == TOKENS ? &params.x_map : &params.x_tail_map;
      for_each_x_step(tile, [&](shared_address to, int column, shared_address full) {
        if (tile.tokens > 0) tma_load(to, map, tile.token, column, full);
      });
    }
  }

  // Issuing a copy is slow enough to set the pace, so the weights and x have a producer each.
  template <class Scheduler>
  DEVICE void produce(int producer, const Scheduler &scheduler) {
    if (producer == 0) {
      scheduler.for_each_tile([&](const work_tile &tile) { load_weights(tile); });
      if (block.peers > 1) stages.wait_for_releases();
    } else {
      if (p.tokens >= TOKENS) prefetch_tensor_map(&params.x_map);
      if (p.tokens % TOKENS != 0) prefetch_tensor_map(&params.x_tail_map);
      wait_for_previous_kernel();
      scheduler.for_each_tile([&](const work_tile &tile) { load_x(tile); });
    }
  }

  // ---- The consumers ----

  // `a` describes this warpgroup's first strip, and `b` the x of its slab number `deep`.
  template <int HALF, bool OVERWRITES = false>
  static DEVICE void multiply_half(tile_acc &acc, const step_registers &own, int deep, uint64_t a,
                                   uint64_t b) {
    b = advance_descriptor(b, HALF * X_STEP_BYTES / 2);
    UNROLL for (int slab = 0; slab < OWN_SLABS; slab++) {
      const uint32_t &metadata = own.metadata[deep][slab].at[HALF % F::METADATA_WORDS];
      uint64_t values = advance_descriptor(a, slab * STRIP_BYTES + deep * F::BYTES + HALF * 2 * CORE_BYTES);
      if constexpr (F::ROUNDS_X) {
        wgmma_sparse_8_bit<OVERWRITES>(acc[slab], values, b, metadata);
      } else if constexpr (F::WIDENS) {
        wgmma_sparse_rs<typename F::number, HALF, OVERWRITES>(acc[slab], own.values[deep][slab][HALF], b,
                                                              metadata);
      } else {
        wgmma_sparse<typename F::number, HALF, OVERWRITES>(acc[slab], values, b, metadata);
      }
    }
  }

  template <bool OVERWRITES>
  DEVICE void start_products(tile_acc &acc, step_registers &own) const {
    const shared_address strips = weight_stage() + block.warpgroup * OWN_SLABS * STRIP_BYTES;
    const uint64_t a = core_matrix_descriptor(strips, CORE_BYTES, ROW_GROUP_BYTES);
    stages.wait_until_full();
    UNROLL for (int slab = 0; slab < OWN_SLABS; slab++) {
      UNROLL for (int deep = 0; deep < DEPTH; deep++) {
        const shared_address from = strips + slab * STRIP_BYTES + deep * F::BYTES;
        own.metadata[deep][slab] = load_metadata<F>(from, block.thread);
        if constexpr (F::WIDENS) {
          F::widen_values(p, load_shared<packet<uint32_t, 4>>(from + 16 * block.thread),
                          own.values[deep][slab]);
          pin_registers(own.values[deep][slab]);
        }
      }
      if constexpr (!OVERWRITES) pin_registers(acc[slab]);
    }
    wgmma_fence();
    UNROLL for (int deep = 0; deep < DEPTH; deep++) {
      const uint64_t b = swizzled_descriptor(x_stage() + deep * Block::X_BYTES);
      if (deep == 0) {
        multiply_half<0, OVERWRITES>(acc, own, deep, a, b);
      } else {
        multiply_half<0>(acc, own, deep, a, b);
      }
      multiply_half<1>(acc, own, deep, a, b);
    }
    wgmma_commit();
  }

  // Starts the next step's products and waits for this step's, whose stage is then free.
  DEVICE void next_step(tile_acc &acc, step_registers &own) {
    const int previous = stages.stage;
    stages.advance();
    start_products<false>(acc, own);
    wgmma_wait<1>();
    stages.release_by_all(previous, block.peers);
  }

  DEVICE void end_products(tile_acc &acc) {
    wgmma_wait<0>();
    stages.release_by_all(stages.stage, block.peers);
    stages.advance();
    UNROLL for (auto &slab : acc) pin_registers(slab);
  }

  DEVICE void multiply_steps(tile_acc &acc, int left) {
    step_registers even, odd;  // a step's registers are in use until the next step's wait
    start_products<true>(acc, even);
    KEEP_ROLLED while (--left > 0) {
      next_step(acc, odd);
      if (--left == 0) break;
      next_step(acc, even);
    }
    end_products(acc);
  }

  // Each step starts from zero, and is then added in fp32. One consumer adds while the other multiplies.
  DEVICE void multiply_promoting(tile_acc &acc, int left) {
    KEEP_ROLLED for (; left > 0; left--) {
      tile_acc part;
      step_registers own;
      start_products<true>(part, own);
      end_products(part);
      UNROLL for (int slab = 0; slab < OWN_SLABS; slab++) {
        UNROLL for (int at = 0; at < TOKENS / 2; at++) acc[slab][at] += part[slab][at];
      }
    }
  }

  DEVICE void multiply(tile_acc &acc, const work_tile &tile) {
    if constexpr (F::PROMOTES) {
      multiply_promoting(acc, tile.steps);
    } else {
      multiply_steps(acc, tile.steps);
    }
  }
};
