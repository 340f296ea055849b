// The pipeline of Hopper's attention kernels. A kernel owns tiles of one side (queries, or keys), and streams
// the other side's tiles past them. Only the producer knows the pattern.
//
// A block has CONSUMERS consumers, and each owns TILE tokens. The producer merges their lines of the layout,
// so a streamed pair of tiles (k and v, or q and d_o) is fetched once for all that need it:
//
//     streamed tile   0   1   2   3   4
//     consumer 0      #       #   #          # is a kept block
//     consumer 1      #   #       #
//     loaded          #   #   #   #
//
// Warps:
//   a warpgroup for each 64 owned tokens   consumers, which follow the messages in their queues
//   the next warp                          the producer, which issues TMA loads, posts the messages, and
//                                          releases a stage on behalf of the consumers that skip it
//   three more                             idle; they complete the warpgroup that gives up its registers
//
// Shared memory, where a tile is [SIZE / 64][TILE][128 bytes], swizzled:
//   own tiles        [CONSUMERS][OWN_TILES]
//   streamed tiles   [STAGES][2]
//   statistics       [STAGES][TILE] {lse, delta}, only when the keys are owned
//   mbarriers        {full, empty} for each of the streamed tiles, and for each consumer's own
//   task info        [CONSUMERS][2] warp_tile
//   message queues   [CONSUMERS][QUEUE_SLOTS] {mbarrier, message}
#pragma once

#include <limits.h>

#include "attention/gpu/warp_tile.cuh"
#include "cuda/parts/pipeline.cuh"

// A step, packed as (tile number, stage, phase), or one of the two negative words.
struct message {
  static constexpr int NEW_TASK = -1, STOP = -2;
  int word;

  DEVICE bool is_step() const { return word >= 0; }
  DEVICE int tile() const { return word >> 5; }
  DEVICE int stage() const { return word >> 1 & 15; }
  DEVICE int phase() const { return word & 1; }
};

// The shape of a block, and the map of its shared memory.
template <int SIDE_, int TILE_, int SIZE_, int CONSUMERS_, int OWN_TILES_>
struct sm90_plan {
  static constexpr int SIDE = SIDE_, TILE = TILE_, SIZE = SIZE_, CONSUMERS = CONSUMERS_,
                       OWN_TILES = OWN_TILES_;
  static constexpr int WARPS_EACH = TILE / 16, CONSUMER_WARPS = CONSUMERS * WARPS_EACH;

  // A tile is SIZE / 64 panels of 128-byte rows.
  static constexpr int PANEL_BYTES = TILE * 128, TILE_BYTES = SIZE / 64 * PANEL_BYTES;
  static constexpr int STATISTICS_BYTES = SIDE == BY_COLUMN ? TILE * 8 : 0;
  static constexpr int QUEUE_SLOTS = 16, SLOT_BYTES = 16, CONTROL_BYTES = 1536;
  static constexpr int OWN_BYTES = CONSUMERS * OWN_TILES * TILE_BYTES;
  static constexpr int FITTING =
      (SM90_SHARED_BYTES - OWN_BYTES - CONTROL_BYTES) / (2 * TILE_BYTES + STATISTICS_BYTES);
  // A queue cannot overflow: each unread step holds a stage, and there are at most two tasks and a stop
  // besides.
  static constexpr int STAGES = FITTING < QUEUE_SLOTS - 4 ? FITTING : QUEUE_SLOTS - 4;

  static DEVICE shared_address own_tile(int consumer, int which) {
    return shared_base() + (consumer * OWN_TILES + which) * TILE_BYTES;
  }
  static DEVICE shared_address streamed_tile(int stage, int which) {
    return shared_base() + OWN_BYTES + (2 * stage + which) * TILE_BYTES;
  }
  static DEVICE shared_address statistics(int stage) {
    return streamed_tile(STAGES, 0) + stage * STATISTICS_BYTES;
  }
  static DEVICE pipeline streamed(int which) { return {statistics(STAGES) + which * 16 * STAGES, STAGES}; }
  static DEVICE pipeline owned() { return {statistics(STAGES) + 32 * STAGES, CONSUMERS}; }
  static DEVICE shared_address task_info(int consumer, unsigned task) {
    return owned().full(CONSUMERS) + (2 * consumer + task % 2) * 16;
  }
  static DEVICE shared_address queue_slot(int consumer, unsigned number) {
    return task_info(CONSUMERS, 0) + (consumer * QUEUE_SLOTS + number % QUEUE_SLOTS) * SLOT_BYTES;
  }
  static_assert(32 * STAGES + CONSUMERS * (48 + QUEUE_SLOTS * SLOT_BYTES) <= CONTROL_BYTES);

  static DEVICE void start() {
    if (thread_index() < CONSUMERS * QUEUE_SLOTS) {
      mbarrier_init(queue_slot(thread_index() / QUEUE_SLOTS, thread_index()), 1);
      fence_mbarrier_init();
    }
    if (thread_index() == 2 * WARP) owned().init(1, WARPS_EACH);
    if (thread_index() == 3 * WARP) streamed(0).init(1, CONSUMER_WARPS);
    if (thread_index() == 4 * WARP) streamed(1).init(1, CONSUMER_WARPS);
    sync_block();
  }
};

// Each lane stands in for one consumer warp.
template <class Plan>
struct sm90_producer {
  static constexpr int SIDE = Plan::SIDE, TILE = Plan::TILE, SIZE = Plan::SIZE;

  const sm90_attention_params &params;
  const attention_problem &p = params.common.problem;
  const int lane = warp_tile::lane(), consumer = Plan::CONSUMERS > 1 ? lane / Plan::WARPS_EACH : 0;
  unsigned messages = 0, tasks = 0;  // so far, for this consumer

  DEVICE bool is_leader() const { return lane < Plan::CONSUMER_WARPS && lane % Plan::WARPS_EACH == 0; }

  DEVICE void post(int word) {
    const shared_address barrier = Plan::queue_slot(consumer, messages++);
    if (!is_leader()) return;
    store_shared(barrier + 8, word);
    mbarrier_arrive(barrier);
  }

  static DEVICE void load_tile(shared_address to, const tensor_map &map, const thin_tensor &from, int batch,
                               int head, int token, shared_address barrier) {
    UNROLL for (int panel = 0; panel < SIZE / 64; panel++) {
      tma_load_4d(to + panel * Plan::PANEL_BYTES, &map, from.strides[0] ? batch : 0,
                  from.strides[1] ? head : 0, token, 64 * panel, barrier);
    }
  }

  // A consumer may still need its own tiles until it hears of the next task, so the message goes first.
  DEVICE void begin_task(const warp_tile &own) {
    if (is_leader()) store_shared(Plan::task_info(consumer, tasks), packet<warp_tile, 1>{{own}});
    post(message::NEW_TASK);
    if (is_leader()) {
      const pipeline barriers = {Plan::owned().barriers, Plan::CONSUMERS, consumer, int(tasks % 2)};
      const shared_address full = barriers.acquire(Plan::OWN_TILES * Plan::TILE_BYTES);
      UNROLL for (int which = 0; which < Plan::OWN_TILES; which++) {
        load_tile(Plan::own_tile(consumer, which), params.own[which], *attention_operand(&p, SIDE, which),
                  own.batch, own.head, own.first, full);
      }
    }
    tasks++;
  }

  DEVICE void load_step(pipeline &place, int batch, int head, int tile, bool is_wanted) {
    const bool is_issuer = elect_one();
    UNROLL for (int which = 0; which < 2; which++) {
      mbarrier_wait(Plan::streamed(which).empty(place.stage), place.phase ^ 1);
      if (!is_issuer) continue;
      const shared_address full = Plan::streamed(which).full(place.stage);
      mbarrier_arrive_expect_tx(full, Plan::TILE_BYTES + (which ? 0 : Plan::STATISTICS_BYTES));
      load_tile(Plan::streamed_tile(place.stage, which), params.streamed[which],
                *attention_operand(&p, 1 - SIDE, which), batch, head, tile * TILE, full);
      if (SIDE == BY_COLUMN && which == 0) {
        tma_load_bytes(Plan::statistics(place.stage), statistics_at(&params.common, batch, head, tile * TILE),
                       Plan::STATISTICS_BYTES, full);
      }
    }
    sync_warp();
    if (is_wanted) {
      post(tile << 5 | place.stage << 1 | place.phase);
    } else if (lane < Plan::CONSUMER_WARPS) {
      UNROLL for (int which = 0; which < 2; which++)
          mbarrier_arrive(Plan::streamed(which).empty(place.stage));
    }
    place.advance();
  }

  // Goes through the consumers' lines in rising order, unless that leaves one consumer idle for too long.
  DEVICE void load_lines(pipeline &place, int batch, int head, entry_span line, int halves) {
    constexpr int DONE = INT_MAX / 2, NOT_URGENT = 1 << 24, PATIENCE = Plan::CONSUMERS == 2 ? 1 : 4;
    const int last = (p.lengths[1 - SIDE] - 1) / TILE;
    auto read = [&](int at) {
      return at >> halves < line.count ? load_global(&line.entries[at >> halves].index) : DONE >> halves;
    };
    int at = 0, current = read(0), following = read(1), idle = 0;
    KEEP_ROLLED while (true) {
      int mine = current << halves | (at & halves);
      if (mine > last) mine = DONE;
      const int least = warp_min(mine == DONE || idle >= PATIENCE ? mine : mine + NOT_URGENT);
      if (least == DONE) return;
      const int tile = least % NOT_URGENT;
      load_step(place, batch, head, tile, mine == tile);
      idle++;
      if (mine == tile) current = following, following = read(++at + 1), idle = 0;
    }
  }

  DEVICE void load() {
    const int halves = p.layout.block > TILE;  // whether a block is two tiles long
    const int heads = SIDE == BY_ROW ? 1 : p.group;
    pipeline place = Plan::streamed(0);
    KEEP_ROLLED for (int work_id = block_index(); work_id < count_work_ids(&params.common);) {
      const int next = lane == 0 ? atomic_increment(params.work_counter) : 0;
      const attention_task task = find_task(&params.common, SIDE, Plan::CONSUMERS * TILE, work_id);
      const int number = task.number * Plan::CONSUMERS + consumer;
      warp_tile own = {task.batch, task.head, INT_MAX, 0};
      if (consumer < Plan::CONSUMERS && number >> halves < p.layout.lengths[SIDE]) {
        const line_work line = layout_work(&p.layout, SIDE, task.batch, task.head * heads, number >> halves);
        own.first = (line.index << halves | (number & halves)) * TILE;
        own.blank = line.blank;
      }
      const bool has_work = own.first < p.lengths[SIDE];
      if (has_work) begin_task(own);
      KEEP_ROLLED for (int head = task.head * heads; head < (task.head + 1) * heads; head++) {
        const entry_span line =
            has_work ? visible_entries(&p, SIDE, task.batch, head, own.first, TILE) : entry_span{};
        load_lines(place, task.batch, SIDE == BY_ROW ? head / p.group : head, line, halves);
      }
      work_id = grid_blocks() + shuffle(next, 0);
    }
    post(message::STOP);
  }
};

template <class T, class Plan>
struct sm90_consumer {
  static constexpr int TILE = Plan::TILE, SIZE = Plan::SIZE;

  const attention_params &params;
  const int warp;
  const attention_problem &p = params.problem;
  const int lane = warp_tile::lane(), consumer = Plan::CONSUMERS > 1 ? warp / Plan::WARPS_EACH : 0;
  unsigned messages = 0, tasks = 0;

  DEVICE message receive() {
    const shared_address barrier = Plan::queue_slot(consumer, messages);
    mbarrier_wait(barrier, messages++ / Plan::QUEUE_SLOTS % 2);
    return {shuffle(load_shared<int>(barrier + 8), 0)};
  }

  // After NEW_TASK: waits for the consumer's own tiles, and gives this warp's rows of them.
  DEVICE warp_tile take_task() {
    mbarrier_wait(Plan::owned().full(consumer), tasks % 2);
    warp_tile own = load_shared<packet<warp_tile, 1>>(Plan::task_info(consumer, tasks++)).at[0];
    own.first = shuffle(own.first, 0) + warp % Plan::WARPS_EACH * 16;
    return own;
  }

  DEVICE void read_own(uint32_t (&to)[SIZE / 16][4], int which) const {
    UNROLL for (int k = 0; k < SIZE / 16; k++) {
      ldmatrix(to[k], Plan::own_tile(consumer, which) + k / 4 * Plan::PANEL_BYTES +
                          swizzled(warp % Plan::WARPS_EACH * 16 + lane % 16, k % 4 * 2 + lane / 16));
    }
  }

  DEVICE void release_own() const {
    sync_warp();
    if (lane == 0) mbarrier_arrive(Plan::owned().empty(consumer));
  }

  DEVICE void await(message step, int which) const {
    mbarrier_wait(Plan::streamed(which).full(step.stage()), step.phase());
  }

  DEVICE void release(message step, int which) const {
    if (lane == 0) mbarrier_arrive(Plan::streamed(which).empty(step.stage()));
  }

  // Columns 16k to 16k + 15 of a tile.
  static DEVICE uint64_t columns_of(shared_address tile, int k) {
    return advance_descriptor(swizzled_descriptor(tile), k / 4 * Plan::PANEL_BYTES + k % 4 * 32);
  }

  // Starts acc = own * transpose(streamed tile), with `own` in registers or in shared memory.
  DEVICE void start_scores(float (&acc)[TILE / 2], uint32_t (&own)[SIZE / 16][4], message step,
                           int which) const {
    const shared_address tile = Plan::streamed_tile(step.stage(), which);
    // This changes no bit. If a loop never writes such operands, ptxas 13.0 can give their registers to
    // another wgmma of the same shape.
    UNROLL for (int k = 0; k < SIZE / 16; k++) own[k][0] |= step.word >> 30;
    pin_registers(own);
    wgmma_fence();
    wgmma_rs<T, false, true>(acc, own[0], columns_of(tile, 0));
    UNROLL for (int k = 1; k < SIZE / 16; k++) wgmma_rs<T, false>(acc, own[k], columns_of(tile, k));
    wgmma_commit();
  }

  DEVICE void start_scores(float (&acc)[TILE / 2], message step, int which) const {
    const shared_address own = Plan::own_tile(consumer, which),
                         tile = Plan::streamed_tile(step.stage(), which);
    wgmma_fence();
    wgmma_overwriting<T>(acc, columns_of(own, 0), columns_of(tile, 0));
    UNROLL for (int k = 1; k < SIZE / 16; k++) wgmma<T>(acc, columns_of(own, k), columns_of(tile, k));
    wgmma_commit();
  }

  // Starts acc += probs * streamed tile.
  DEVICE void start_values(float (&acc)[SIZE / 2], uint32_t (&probs)[TILE / 16][4], message step,
                           int which) const {
    const uint64_t rows =
        core_matrix_descriptor(Plan::streamed_tile(step.stage(), which), Plan::PANEL_BYTES, 1024) |
        uint64_t(1) << 62;
    pin_registers(acc);
    pin_registers(probs);
    wgmma_fence();
    UNROLL for (int k = 0; k < TILE / 16; k++)
        wgmma_rs<T, true>(acc, probs[k], advance_descriptor(rows, k * 16 * 128));
    wgmma_commit();
  }
};

template <class Plan, class Consumer>
DEVICE void run_pipeline(const sm90_attention_params &params) {
  const int warp = uniform_warp_index();
  Plan::start();
  if (warp >= Plan::CONSUMER_WARPS) {
    shrink_registers<Plan::CONSUMER_WARPS == 8 ? 40 : 32>();
    if (warp == Plan::CONSUMER_WARPS) sm90_producer<Plan>{params}.load();
  } else {
    grow_registers<Plan::CONSUMER_WARPS == 8 ? 232 : 160>();
    Consumer{{params.common, warp}}.consume();
  }
}
