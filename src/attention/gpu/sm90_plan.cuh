// The warps and shared memory of Hopper's attention kernels. A kernel owns tokens of one side (queries, or
// keys), and streams the other side's tiles past them. Only the scheduler knows the pattern.
//
// Warps:
//   CONSUMERS warpgroups   each owns 64 tokens, and follows one order in each round
//   the scheduler          reads the layout, and writes the rounds (sm90_scheduler.cuh)
//   two loaders            read the rounds ahead of the consumers. Each fetches one streamed operand by TMA,
//                          and releases a stage on behalf of the consumers that skip it
//   a third loader         fetches the own tiles
//
// Shared memory, where a tile is [SIZE / 64][its tokens][128 bytes], swizzled:
//   own tiles        [CONSUMERS][OWN_TILES], of 64 tokens
//   streamed tiles   [STAGES][2], of TILE tokens: k and v, or q and d_o
//   statistics       [STAGES][TILE] {lse, delta}, only when the keys are owned
//   rounds           [ROUNDS][CONSUMERS] order_record
//   windows          [CONSUMERS][32] words, which are the scheduler's
//   mbarriers        {full, empty} for each round and for each consumer's own tiles; for each streamed
//                    operand, `full` for each of LOADS and `empty` for each stage
#pragma once

#include <limits.h>

#include "attention/gpu/warp_tile.cuh"
#include "cuda/parts/pipeline.cuh"

// What a consumer does in a round: take a step, rest, begin a task, or stop. All do the last two together.
struct order {
  static constexpr int REST = -1, STOP = -2;
  int word;

  // `load` counts the block's loads of streamed tiles.
  static DEVICE order step(int tile, int stage, unsigned load) {
    return {tile << 13 | int(load % 512) << 4 | stage};
  }
  static DEVICE order task(int first_token) { return {INT_MIN + first_token}; }

  DEVICE bool is_step() const { return word >= 0; }
  DEVICE int tile() const { return word >> 13; }
  DEVICE unsigned load() const { return word >> 4 & 511; }
  DEVICE int stage() const { return word & 15; }

  DEVICE bool is_task() const { return word < STOP; }
  DEVICE int first_token() const { return word & INT_MAX; }
};

struct alignas(16) order_record {
  order what;
  int batch, head;  // of the tiles to fetch
  float blank;      // of a task's line
};

template <int SIDE_, int TILE_, int SIZE_, int CONSUMERS_, int OWN_TILES_>
struct sm90_plan {
  static constexpr int SIDE = SIDE_, TILE = TILE_, SIZE = SIZE_, CONSUMERS = CONSUMERS_,
                       OWN_TILES = OWN_TILES_;
  static constexpr int CONSUMER_WARPS = 4 * CONSUMERS, LOADERS = 3, ROUNDS = CONSUMERS == 2 ? 16 : 32;

  // A wait knows a phase by its parity alone, and a consumer can be all the rounds ahead of the loaders. So
  // `full` barriers go round more slowly than the stages do.
  static constexpr int LOADS = CONSUMERS == 2 ? 64 : CONSUMERS == 3 ? 128 : 256, MOST_STAGES = 12;
  static_assert(LOADS >= (ROUNDS + 2) * CONSUMERS);

  static constexpr int OWN_TILE_BYTES = 2 * SM90_OWN_TOKENS * SIZE, TILE_BYTES = 2 * TILE * SIZE;
  static constexpr int STATISTICS_BYTES = SIDE == BY_COLUMN ? TILE * 8 : 0;
  static constexpr int OWN_BYTES = CONSUMERS * OWN_TILES * OWN_TILE_BYTES;
  static constexpr int CONTROL_BYTES =
      (16 * ROUNDS + 4 * WARP) * CONSUMERS + 16 * (ROUNDS + CONSUMERS + LOADS + MOST_STAGES);
  static constexpr int FITTING =
      (SM90_SHARED_BYTES - OWN_BYTES - CONTROL_BYTES) / (2 * TILE_BYTES + STATISTICS_BYTES);
  static constexpr int STAGES = FITTING < MOST_STAGES ? FITTING : MOST_STAGES;
  static_assert(STAGES >= CONSUMERS, "a round may take a stage for each consumer");

  static DEVICE shared_address own_tile(int consumer, int which) {
    return shared_base() + (consumer * OWN_TILES + which) * OWN_TILE_BYTES;
  }
  static DEVICE shared_address streamed_tile(int stage, int which) {
    return shared_base() + OWN_BYTES + (2 * stage + which) * TILE_BYTES;
  }
  static DEVICE shared_address statistics(int stage) {
    return streamed_tile(STAGES, 0) + stage * STATISTICS_BYTES;
  }
  static DEVICE shared_address record(int round, int consumer) {
    return statistics(STAGES) + (round * CONSUMERS + consumer) * sizeof(order_record);
  }
  static DEVICE shared_address window_word(int consumer, int at) {
    return record(ROUNDS, 0) + 4 * (consumer * WARP + at);
  }
  static DEVICE pipeline rounds() { return {window_word(CONSUMERS, 0), ROUNDS}; }
  static DEVICE pipeline owned() { return {rounds().full(ROUNDS), CONSUMERS}; }
  static DEVICE shared_address full(unsigned load, int which) {
    return owned().full(CONSUMERS) + 16 * (load % LOADS) + 8 * which;
  }
  static DEVICE shared_address empty(int stage, int which) { return full(0, which) + 16 * (LOADS + stage); }

  // Threads read the statistics with ordinary loads, so each releases those itself, as racecheck needs.
  static DEVICE int releasing_lanes(int which) { return STATISTICS_BYTES && which == 0 ? WARP : 1; }

  static DEVICE void start() {
    const int at = thread_index();
    if (at < 2 * LOADS) mbarrier_init(full(at / 2, at % 2), 1);
    if (at < 2 * STAGES) mbarrier_init(empty(at / 2, at % 2), CONSUMER_WARPS * releasing_lanes(at % 2));
    if (at < ROUNDS) pipeline{rounds().full(at), 1}.init(CONSUMERS, CONSUMER_WARPS + LOADERS);
    if (at < CONSUMERS) pipeline{owned().full(at), 1}.init(1, 4);
    fence_mbarrier_init();
    sync_block();
  }
};
