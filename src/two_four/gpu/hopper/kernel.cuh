// 2:4 linear on Hopper, put together from four parts that know nothing of each other: a scheduler says which
// tiles a block takes, producers load one, a main loop multiplies it, and an epilogue finishes it. Blocks are
// persistent, so the next tile's loads overlap this tile's store.
//
// The tile is ROWS of the weight by TOKENS of x. A step is one stage along K, which is one slab
// (format/form.h) or for W8 sometimes two:
//
//                 one step            TOKENS
//                +--------+        +----------+
//   consumer 0   |  slab  |   ->   |   acc    |  64 rows, 16 to each warp
//   consumer 1   |  slab  |   ->   |   acc    |  (the tallest tiles give each consumer two slabs, which in
//                +--------+        +----------+   a gated product are gate and up: parts.cuh)
//
// Warps:
//   warpgroups 0 to CONSUMERS - 1   consumers, which run the main loop's products and then the epilogue
//   the next warp                   the producer of weights; one elected lane issues the copies
//   the one after                   the producer of x, likewise
//   two more, in large tiles        idle; they complete the warpgroup that gives up its registers
//
// Shared memory, with what must be aligned to 1024 bytes first:
//   store buffers   [CONSUMERS][store_tokens][128 bytes], swizzled
//   x               [stages][X_TILES][TOKENS][128 bytes], swizzled
//   weights         [stages][ROWS / 64][DEPTH] slabs, as they lie in global memory
//   mbarriers       [stages] {full, empty}; and with split-K, one for each consumer (splits.cuh)
#pragma once

#include "two_four/gpu/hopper/epilogue.cuh"
#include "two_four/gpu/hopper/mainloop.cuh"
#include "two_four/gpu/hopper/producers.cuh"

template <class Block, class Producers, class Mainloop, class Epilogue, class Scheduler>
DEVICE void run_sm90_linear(const sm90_params &params, const Scheduler &scheduler) {
  constexpr bool MOVES_REGISTERS = SM90_MOVES_REGISTERS(Block::ROWS, Block::TOKENS);
  const Block block = {params};
  Producers producers = {block};
  Mainloop mainloop = {block};
  Epilogue epilogue = {block};
  allow_next_kernel();
  producers.start();
  scheduler.start();

  if (block.warpgroup == Block::CONSUMERS) {
    if constexpr (MOVES_REGISTERS) shrink_registers<Block::CONSUMERS == 2 ? 40 : 32>();
    if (block.warp % 4 < SM90_PRODUCERS && elect_one()) producers.produce(block.warp % 4, scheduler);
    sync_warp();
    epilogue.join_as_producer();
  } else {
    if constexpr (MOVES_REGISTERS) grow_registers<Block::CONSUMERS == 2 ? 232 : 160>();
    epilogue.start();
    wait_for_previous_kernel();
    scheduler.for_each_tile([&](const work_tile &tile) {
      if (!block.has_own_slab(tile, 0)) return mainloop.sit_out(tile);
      epilogue.compute(tile, [&](auto &acc) { mainloop.multiply(acc, tile); });
    });
    epilogue.drain();
  }
  if (block.peers > 1) sync_cluster_relaxed();  // the peer may still use this block's shared memory
}

template <class Block>
DEVICE auto banded_scheduler_for(const sm90_params &params) {
  return banded_scheduler<Block::ROWS, Block::TOKENS, Block::CUTS>{params.schedule, params.linear.tokens,
                                                                   params.linear.steps / Block::DEPTH};
}

#define SM90_LINEAR_KERNEL(F, rows, tokens)                                                          \
  KERNEL(sm90_two_four_linear_##rows##x##tokens##_##F, sm90_params, SM90_THREADS(rows, tokens), 1) { \
    using block = sm90_block<formats::F, rows, tokens>;                                              \
    run_sm90_linear<block, sm90_producers<block>, sm90_mainloop<block>, sm90_epilogue<block>>(       \
        params, banded_scheduler_for<block>(params));                                                \
  }
