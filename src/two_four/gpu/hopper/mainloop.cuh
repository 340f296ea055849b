// The main loop of Hopper's kernel: producers fill the pipeline's stages through TMA, and consumers multiply
// them with wgmma.sp. It is told which tile to compute, and leaves the result in the accumulators.
#pragma once

#include "cuda/parts/pipeline.cuh"
#include "two_four/gpu/hopper/block.cuh"
#include "two_four/gpu/parts.cuh"

// Slabs are usually packed weights. HAS_FRESH_SLABS says that the previous kernel writes them, as it does
// with pruned inputs.
template <class Block, bool HAS_FRESH_SLABS = false>
struct sm90_mainloop {
  using F = typename Block::format;
  using tile_acc = typename Block::tile_acc;
  static constexpr int TOKENS = Block::TOKENS, SLABS = Block::SLABS, OWN_SLABS = Block::OWN_SLABS;
  static constexpr int DEPTH = Block::DEPTH, X_TILES = Block::X_TILES, STRIP_BYTES = Block::STRIP_BYTES,
                       WEIGHT_BYTES = Block::WEIGHT_BYTES;

  // What a consumer takes from a stage. A wgmma reads its metadata while it runs, and ptxas lets a loop's
  // next turn overwrite that, so even and odd steps each have their own.
  struct step_operands {
    uint64_t a, b;  // descriptors of this warpgroup's first strip, and of x
    typename F::metadata metadata[DEPTH][OWN_SLABS];
    packet<uint32_t, 4> narrow[DEPTH][OWN_SLABS];  // only for W8
    int4_operands int4[OWN_SLABS];                 // for W4, in place of the last two
    uint32_t values[2 * X_TILES][OWN_SLABS][4];    // what either is widened to
  };

  const Block &block;
  const sm90_params &params = block.params;
  const linear_params &p = params.linear;
  const tile_schedule &plan = params.schedule;
  pipeline stages = {block.barriers, params.stages};

  // Every thread of the block calls this first.
  DEVICE void start() const {
    const int releases = Block::CONSUMERS * pipeline::releases_by_all(block.peers);
    // A warp takes long over each barrier, however many of its lanes help. So the warps share the stages.
    if (elect_one()) {
      KEEP_ROLLED for (int at = block.warp; at < params.stages; at += block_threads() / WARP) {
        pipeline{stages.full(at), 1}.init(SM90_PRODUCERS, releases);
      }
    }
    sync_block();
    if (block.peers > 1) sync_cluster_relaxed();
  }

  DEVICE shared_address x_stage() const { return block.x_stages + stages.stage * X_TILES * Block::X_BYTES; }
  DEVICE shared_address weight_stage() const { return block.weight_stages + stages.stage * WEIGHT_BYTES; }

  // ---- The producers ----

  static constexpr uint16_t BOTH_PEERS = 0b11;

  // What a strip's copy moves, which is less than its room if it is W4.
  DEVICE int strip_bytes() const { return DEPTH * F::packed_bytes(p); }

  // Calls copy(destination, source, barrier) for COUNT slabs of each step, from `first` on.
  template <int COUNT, class Copy>
  DEVICE void for_each_strip(const work_tile &tile, int first, Copy copy) {
    const char *from[COUNT];
    UNROLL for (int at = 0; at < COUNT; at++) {
      const part_row row = locate<Block::ROWS>(p, tile.row + (first + at) * SLAB_ROWS, tile.expert);
      from[at] = row.slab<F>(p) + int64_t(tile.first_step) * strip_bytes();
    }
    const int bytes = int(smaller(SLABS, tile.rows / SLAB_ROWS)) * strip_bytes();
    KEEP_ROLLED for (int step = 0; step < tile.steps; step++, stages.advance()) {
      const shared_address to = weight_stage() + first * STRIP_BYTES, full = stages.acquire(bytes);
      UNROLL for (int at = 0; at < COUNT; at++) {
        if (Block::has_slab(tile, first + at)) copy(to + at * STRIP_BYTES, from[at], full);
        from[at] += strip_bytes();
      }
    }
  }

  // Packed weights never change, so these loads start while the previous kernel is still writing x.
  DEVICE void load_weights(const work_tile &tile) {
    if constexpr (SLABS % 2 == 0 && !HAS_FRESH_SLABS) {
      if (plan.token_peers > 1) {
        return for_each_strip<SLABS / 2>(tile, block_index() % 2 * (SLABS / 2),
                                         [&](shared_address to, const char *from, shared_address full) {
                                           tma_stream_multicast(to, from, strip_bytes(), full, BOTH_PEERS);
                                         });
      }
    }
    for_each_strip<SLABS>(tile, 0, [&](shared_address to, const char *from, shared_address full) {
      if constexpr (HAS_FRESH_SLABS) {
        tma_load_bytes(to, from, strip_bytes(), full);  // they will be read again, so L2 should keep them
      } else {
        tma_stream_bytes(to, from, strip_bytes(), full);
      }
    });
  }

  // Calls copy(destination, column, barrier) for each tile of x, which must bring the tile's tokens.
  template <class Copy>
  DEVICE void for_each_x_step(const work_tile &tile, Copy copy) {
    int column = tile.first_step * X_TILES * SLAB_COLUMNS;
    KEEP_ROLLED for (int step = 0; step < tile.steps; step++, stages.advance()) {
      const shared_address full = stages.acquire(X_TILES * tile.tokens * X_STEP_BYTES);
      UNROLL for (int at = 0; at < X_TILES; at++, column += SLAB_COLUMNS) {
        copy(x_stage() + at * Block::X_BYTES, column, full);
      }
    }
  }

  // TMA is slow to fill rows with zeros, so a short last tile has a map of its own. The rest of its stage
  // holds leftovers, which only reach results that are dropped.
  DEVICE void load_x(const work_tile &tile) {
    if (tile.tokens == TOKENS && plan.row_peers > 1) {
      const int skipped = block_index() % 2 * (TOKENS / 2);
      for_each_x_step(tile, [&](shared_address to, int column, shared_address full) {
        tma_multicast(to + skipped * X_STEP_BYTES, &params.x_map, tile.token + skipped, column, full,
                      BOTH_PEERS);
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
      if constexpr (HAS_FRESH_SLABS) wait_for_previous_kernel();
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

  const shared_address own_strips = block.weight_stages + block.warpgroup * OWN_SLABS * STRIP_BYTES;
  const uint64_t first_a = core_matrix_descriptor(own_strips, CORE_BYTES, ROW_GROUP_BYTES);
  const uint64_t first_b = swizzled_descriptor(block.x_stages);

  // As advance_descriptor, without the carry that ptxas would work out in every step.
  DEVICE uint64_t in_stage(uint64_t first, int stage_bytes) const {
    return first >> 32 << 32 | uint32_t(uint32_t(first) + stages.stage * (stage_bytes / 16));
  }

  // From here on, USED counts the slabs that this consumer has in the tile.
  template <int USED>
  DEVICE void fetch(step_operands &step) const {
    step.a = in_stage(first_a, WEIGHT_BYTES);
    step.b = in_stage(first_b, X_TILES * Block::X_BYTES);
    UNROLL for (int at = 0; at < DEPTH * USED; at++) {
      const shared_address slab = own_strips + stages.stage * WEIGHT_BYTES + at * F::BYTES;
      if constexpr (F::IS_INT4) {
        step.int4[at].load(p, slab + block.warp % 4 * p.quarter_bytes);
      } else {
        step.metadata[at % DEPTH][at / DEPTH] = load_metadata<F>(slab, block.thread);
      }
      if constexpr (F::WIDENS)
        step.narrow[at % DEPTH][at / DEPTH] = load_shared<packet<uint32_t, 4>>(slab + 16 * block.thread);
    }
  }

  // A wgmma covers half of a tile of x. This issues the step's halves from FIRST up to END.
  template <int USED, int FIRST, int END, bool OVERWRITES>
  static DEVICE void issue(tile_acc &acc, const step_operands &step) {
    constexpr int DEEP = FIRST / 2, HALF = FIRST % 2;
    const uint64_t b = advance_descriptor(step.b, DEEP * Block::X_BYTES + HALF * X_STEP_BYTES / 2);
    UNROLL for (int slab = 0; slab < USED; slab++) {
      const uint32_t &metadata = F::IS_INT4 ? step.int4[slab].metadata.at[DEEP]
                                            : step.metadata[DEEP % DEPTH][slab].at[HALF % F::METADATA_WORDS];
      const uint64_t a =
          advance_descriptor(step.a, slab * STRIP_BYTES + DEEP * F::BYTES + HALF * 2 * CORE_BYTES);
      if constexpr (F::ROUNDS_X) {
        wgmma_sparse_8_bit<OVERWRITES>(acc[slab], a, b, metadata);
      } else if constexpr (F::IS_NARROW) {
        wgmma_sparse_rs<typename F::number, HALF, OVERWRITES>(acc[slab], step.values[FIRST][slab], b,
                                                              metadata);
      } else {
        wgmma_sparse<typename F::number, HALF, OVERWRITES>(acc[slab], a, b, metadata);
      }
    }
    if constexpr (FIRST + 1 < END) issue<USED, FIRST + 1, END, false>(acc, step);
  }

  template <int USED, int FIRST, int END, bool OVERWRITES>
  DEVICE void start_batch(tile_acc &acc, step_operands &step) const {
    if constexpr (F::IS_NARROW) {
      UNROLL for (int half = FIRST; half < END; half++) {
        UNROLL for (int slab = 0; slab < USED; slab++) {
          if constexpr (F::IS_INT4) {
            const int4_operands &own = step.int4[slab];
            own.widen<typename F::number>(p, half, step.values[half][slab]);
          } else {
            const uint32_t *narrow = step.narrow[half / 2][slab].at + half % 2 * 2;
            F::widen_half(p, narrow[0], narrow[1], step.values[half][slab]);
          }
          pin_registers(step.values[half][slab]);
        }
      }
    }
    wgmma_fence();
    issue<USED, FIRST, END, OVERWRITES>(acc, step);
    wgmma_commit();
  }

  // Starts a step's products and waits for the previous step's, whose stage is then free.
  template <int USED, bool IS_FIRST, int HALVES = 2 * X_TILES>
  DEVICE void multiply_step(tile_acc &acc, step_operands &step) {
    const int previous = stages.stage;
    if constexpr (!IS_FIRST) stages.advance();
    stages.wait_until_full();
    fetch<USED>(step);
    start_batch<USED, 0, HALVES, IS_FIRST>(acc, step);
    if constexpr (!IS_FIRST) {
      wgmma_wait<1>();
      stages.release_by_all(previous, block.peers);
    }
  }

  // These tiles leave registers for only one step's widened values, so its two ends take turns instead.
  static constexpr bool IS_CRAMPED =
      F::IS_NARROW && (OWN_SLABS > 1 || (F::IS_INT4 && Block::CONSUMERS == 3 && TOKENS >= 64));

  template <int USED, bool IS_FIRST>
  DEVICE void multiply_halves(tile_acc &acc, step_operands &first, step_operands &second) {
    multiply_step<USED, IS_FIRST, X_TILES>(acc, first);
    fetch<USED>(second);
    start_batch<USED, X_TILES, 2 * X_TILES, false>(acc, second);
    wgmma_wait<1>();
  }

  DEVICE void end_products(tile_acc &acc) {
    wgmma_wait<0>();
    stages.release_by_all(stages.stage, block.peers);
    stages.advance();
    UNROLL for (auto &slab : acc) pin_registers(slab);
  }

  // Each step starts from zero, and is then added in fp32. One consumer adds while the other multiplies.
  DEVICE void multiply_promoting(tile_acc &acc, const work_tile &tile) {
    KEEP_ROLLED for (int left = tile.steps; left > 0; left--) {
      tile_acc part;
      step_operands step;
      multiply_step<OWN_SLABS, true>(part, step);
      end_products(part);
      UNROLL for (int slab = 0; slab < OWN_SLABS; slab++) {
        UNROLL for (int at = 0; at < TOKENS / 2; at++) acc[slab][at] += part[slab][at];
      }
    }
  }

  template <int USED>
  DEVICE void multiply_slabs(tile_acc &acc, const work_tile &tile) {
    step_operands even, odd;
    if constexpr (IS_CRAMPED) {
      multiply_halves<USED, true>(acc, even, odd);
      KEEP_ROLLED for (int left = tile.steps - 1; left > 0; left--)
          multiply_halves<USED, false>(acc, even, odd);
    } else {
      multiply_step<USED, true>(acc, even);
      KEEP_ROLLED for (int left = tile.steps - 1; left > 0; left -= 2) {
        multiply_step<USED, false>(acc, odd);
        if (left == 1) break;
        multiply_step<USED, false>(acc, even);
      }
    }
    end_products(acc);
  }

  DEVICE void multiply(tile_acc &acc, const work_tile &tile) {
    if constexpr (F::PROMOTES) return multiply_promoting(acc, tile);
    if constexpr (Block::CUTS && OWN_SLABS > 1) {
      if (!block.has_own_slab(tile, 1)) return multiply_slabs<1>(acc, tile);
    }
    multiply_slabs<OWN_SLABS>(acc, tile);
  }

  // A consumer with no slab must still release the stages.
  DEVICE void sit_out(const work_tile &tile) {
    KEEP_ROLLED for (int left = tile.steps; left > 0; left--, stages.advance()) {
      stages.wait_until_full();
      stages.release_by_all(stages.stage, block.peers);
    }
  }
};
