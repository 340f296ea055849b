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
  pipeline stages = {block.barriers, params.stages};

  // Every thread of the block calls this first.
  DEVICE void start() const {
    stages.init_together(SM90_PRODUCERS, Block::CONSUMERS * pipeline::releases_by_all(block.peers));
    sync_block();
    if (block.peers > 1) sync_cluster_relaxed();
  }

  DEVICE shared_address x_stage() const { return block.x_stages + stages.stage * X_TILES * Block::X_BYTES; }
  DEVICE shared_address weight_stage() const { return block.weight_stages + stages.stage * WEIGHT_BYTES; }

  static constexpr uint16_t BOTH_PEERS = 0b11;

  // What a strip's copy moves, which is less than its room if it is W4.
  DEVICE int strip_bytes() const { return DEPTH * F::packed_bytes(p); }

  // Packed weights never change, so these loads start while the previous kernel is still writing x.
  DEVICE void load_weights(const work_tile &tile) {
    const char *from[SLABS];
    UNROLL for (int slab = 0; slab < SLABS; slab++) {
      const part_row row = locate<Block::ROWS>(p, tile.row + slab * SLAB_ROWS, tile.expert);
      from[slab] = row.slab<F>(p) + int64_t(tile.first_step) * strip_bytes();
    }
    // Fresh slabs will be read again, so L2 should keep them.
    constexpr auto load = HAS_FRESH_SLABS ? tma_load_bytes : tma_stream_bytes;
    const int bytes = int(smaller(SLABS, tile.rows / SLAB_ROWS)) * strip_bytes();
    KEEP_ROLLED for (int step = 0; step < tile.steps; step++, stages.advance()) {
      const shared_address to = weight_stage(), full = stages.acquire(bytes);
      UNROLL for (int slab = 0; slab < SLABS; slab++) {
        if (Block::has_slab(tile, slab)) load(to + slab * STRIP_BYTES, from[slab], strip_bytes(), full);
        from[slab] += strip_bytes();
      }
    }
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
    if (tile.tokens == TOKENS && block.peers > 1) {
      const int skipped = block_index() % 2 * (TOKENS / 2);
      for_each_x_step(tile, [&](shared_address to, int column, shared_address full) {
        tma_multicast(to + skipped * X_STEP_BYTES, &params.x_map, tile.token + skipped, column, full,
                      BOTH_PEERS);
      });
    } else {
      const tensor_map *map = tile.tokens == TOKENS ? &params.x_map : &params.x_tail_map;
      for_each_x_step(tile, [&](shared_address to, int column, shared_address full) {
        tma_load(to, map, tile.token, column, full);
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
