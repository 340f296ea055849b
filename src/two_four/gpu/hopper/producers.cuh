// The producers of Hopper's kernel, which fill the pipeline's stages through TMA.
#pragma once

#include "cuda/parts/pipeline.cuh"
#include "two_four/gpu/hopper/block.cuh"
#include "two_four/gpu/parts.cuh"

// Slabs are usually packed weights. HAS_FRESH_SLABS says that the previous kernel writes them, as it does
// with pruned inputs.
template <class Block, bool HAS_FRESH_SLABS = false>
struct sm90_producers {
  using F = typename Block::format;
  static constexpr int TOKENS = Block::TOKENS, SLABS = Block::SLABS, DEPTH = Block::DEPTH,
                       X_TILES = Block::X_TILES, STRIP_BYTES = Block::STRIP_BYTES,
                       WEIGHT_BYTES = Block::WEIGHT_BYTES;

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
};
