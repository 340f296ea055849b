// The grouped product on Hopper: the kernel that hopper/kernel.cuh draws, under grouped_scheduler. The list
// of a block's tiles follows the mbarriers in shared memory. Blocks have no peers: sharing x gains nothing.
#pragma once

#include "two_four/gpu/grouped/params.h"
#include "two_four/gpu/grouped/unrouted.cuh"
#include "two_four/gpu/hopper/kernel.cuh"

template <class Block>
DEVICE const sm90_grouped_params &grouped_params(const Block &block) {
  return (const sm90_grouped_params &)block.params;  // which is its first member
}

// The same warps and shared memory, with fewer tokens to multiply.
template <class Block, int WIDTH>
struct narrowed_block : Block {
  static constexpr int TOKENS = WIDTH;
  using tile_acc = typename Block::format::acc_type[Block::OWN_SLABS][WIDTH / 2];
};

// Most tiles are short, by a length that the host cannot know. Loading a whole tile for one would waste L2's
// bandwidth, so it takes the lowest of several boxes that covers it.
template <class Block>
struct grouped_producers : sm90_producers<Block> {
  using plain = sm90_producers<Block>;

  DEVICE const tensor_map *short_map(int at) const { return &grouped_params(this->block).short_maps[at]; }

  DEVICE void start() const {
    const int at = thread_index() - WARP;
    if (at >= 0 && at < short_maps_for(Block::TOKENS, this->p.tokens)) prefetch_tensor_map(short_map(at));
    if (at == SHORT_MAPS && this->p.tokens >= Block::TOKENS) prefetch_tensor_map(&this->params.x_map);
    plain::start();
  }

  DEVICE void load_x(work_tile tile) {
    const bool is_short = tile.tokens <= Block::TOKENS / 2;
    int level = 0;
    while (1 << level < tile.tokens) level++;
    tile.tokens = int(smaller(is_short ? 1 << level : Block::TOKENS, this->p.tokens));
    if (!is_short) return plain::load_x(tile);
    this->for_each_x_step(tile, [&](shared_address to, int column, shared_address full) {
      tma_load(to, short_map(level), tile.token, column, full);
    });
  }

  template <class Scheduler>
  DEVICE void produce(int producer, const Scheduler &scheduler) {
    if (producer == 0) return plain::produce(producer, scheduler);
    wait_for_previous_kernel();
    scheduler.for_each_tile([&](const work_tile &tile) { load_x(tile); });
  }
};

template <class Block>
struct grouped_mainloop : sm90_mainloop<Block> {
  // The epilogue has chosen the width, by the accumulators that it gives.
  template <class Acc, int COUNT>
  DEVICE void multiply(Acc (&acc)[Block::OWN_SLABS][COUNT], const work_tile &tile) {
    const narrowed_block<Block, 2 *COUNT> narrow = {this->block};
    sm90_mainloop<narrowed_block<Block, 2 *COUNT>> loop = {narrow};
    loop.stages = this->stages;
    loop.multiply(acc, tile);
    this->stages = loop.stages;
  }
};

template <class Block>
struct grouped_epilogue : sm90_epilogue<Block> {
  // The widths cannot share an epilogue: ptxas serialises wgmmas whose accumulators meet after a branch.
  template <int WIDTH = Block::TOKENS, class Multiply>
  DEVICE void compute(const work_tile &tile, Multiply multiply) {
    constexpr int NEXT = NARROWER_WIDTH(Block::format::FORM, WIDTH);
    if constexpr (NEXT > 0) {
      if (tile.tokens <= NEXT) return compute<NEXT>(tile, multiply);
    }
    const narrowed_block<Block, WIDTH> narrow = {this->block};
    sm90_epilogue<narrowed_block<Block, WIDTH>>{narrow}.compute(tile, multiply);
  }

  DEVICE void drain() const {
    zero_unrouted_tokens(this->p, grouped_params(this->block).schedule, Block::CONSUMERS * WARPGROUP);
    sm90_epilogue<Block>::drain();
  }
};

template <class Block>
DEVICE void run_sm90_grouped(const sm90_grouped_params &params) {
  const linear_params &p = params.plain.linear;
  const grouped_scheduler<Block::ROWS, Block::TOKENS, true> scheduler = {params.schedule, p.tokens,
                                                                         p.steps / Block::DEPTH};
  run_sm90_linear<Block, grouped_producers<Block>, grouped_mainloop<Block>, grouped_epilogue<Block>>(
      params.plain, scheduler);
}

#define SM90_GROUPED_KERNEL(F, rows, tokens, blocks_per_sm)                                              \
  KERNEL(sm90_two_four_grouped_##rows##x##tokens##_##F, sm90_grouped_params, SM90_THREADS(rows, tokens), \
         blocks_per_sm) {                                                                                \
    run_sm90_grouped<sm90_block<formats::F, rows, tokens, true>>(params);                                \
  }
