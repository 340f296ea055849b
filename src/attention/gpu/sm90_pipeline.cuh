// The warps of Hopper's attention kernels that follow the scheduler's orders: the loaders, and what all
// consumers have in common. sm90_plan.cuh draws the warps and shared memory.
#pragma once

#include "attention/gpu/sm90_scheduler.cuh"

// One thread of its warp.
template <class Plan>
struct sm90_loader {
  static constexpr int SIDE = Plan::SIDE, TILE = Plan::TILE, CONSUMERS = Plan::CONSUMERS;

  const sm90_attention_params &params;
  const attention_problem &p = params.common.problem;
  unsigned rounds = 0;
  order orders[CONSUMERS] = {};
  int batch = 0, head = 0;

  // False after the last round.
  DEVICE bool receive() {
    const int slot = rounds % Plan::ROUNDS;
    mbarrier_wait(Plan::rounds().full(slot), rounds++ / Plan::ROUNDS % 2);
    const order_record first = load_shared<order_record>(Plan::record(slot, 0));
    orders[0] = first.what, batch = first.batch, head = first.head;
    UNROLL for (int at = 1; at < CONSUMERS; at++) orders[at] = load_shared<order>(Plan::record(slot, at));
    mbarrier_arrive(Plan::rounds().empty(slot));
    return first.what.word != order::STOP;
  }

  template <int TOKENS>
  DEVICE void load_tile(shared_address to, const tensor_map &map, const thin_tensor &from, int token,
                        shared_address barrier) const {
    UNROLL for (int panel = 0; panel < Plan::SIZE / 64; panel++) {
      tma_load_4d(to + panel * TOKENS * 128, &map, from.strides[0] ? batch : 0, from.strides[1] ? head : 0,
                  token, 64 * panel, barrier);
    }
  }

  DEVICE void load_own() {
    KEEP_ROLLED for (pipeline place = Plan::owned(); receive();) {
      if (!orders[0].is_task()) continue;
      UNROLL for (int consumer = 0; consumer < CONSUMERS; consumer++, place.advance()) {
        const shared_address full = place.acquire(Plan::OWN_TILES * Plan::OWN_TILE_BYTES);
        UNROLL for (int which = 0; which < Plan::OWN_TILES; which++) {
          load_tile<SM90_OWN_TOKENS>(Plan::own_tile(consumer, which), params.own[which],
                                     *attention_operand(&p, SIDE, which), orders[consumer].first_token(),
                                     full);
        }
      }
    }
  }

  template <int WHICH>
  DEVICE void load_step(order step, int phase) const {
    constexpr int STATISTICS_BYTES = WHICH == 0 ? Plan::STATISTICS_BYTES : 0;
    const shared_address full = Plan::full(step.load(), WHICH), empty = Plan::empty(step.stage(), WHICH);
    const int token = step.tile() * TILE;
    mbarrier_arrive_expect_tx(full, Plan::TILE_BYTES + STATISTICS_BYTES);
    mbarrier_wait(empty, phase ^ 1);
    load_tile<TILE>(Plan::streamed_tile(step.stage(), WHICH), params.streamed[WHICH],
                    *attention_operand(&p, 1 - SIDE, WHICH), token, full);
    if (STATISTICS_BYTES) {
      tma_load_bytes(Plan::statistics(step.stage()), statistics_at(&params.common, batch, head, token),
                     STATISTICS_BYTES, full);
    }
    int skipping = 0;
    UNROLL for (const order &each : orders) skipping += each.word != step.word;
    if (skipping) mbarrier_arrive_many(empty, 4 * skipping * Plan::releasing_lanes(WHICH));
  }

  template <int WHICH>
  DEVICE void load_streamed() {
    KEEP_ROLLED for (int phase = 0; receive();) {
      UNROLL for (int consumer = 0; consumer < CONSUMERS; consumer++) {
        const order step = orders[consumer];
        bool is_new = step.is_step();
        UNROLL for (int other = 0; other < consumer; other++) is_new &= orders[other].word != step.word;
        if (!is_new) continue;
        load_step<WHICH>(step, phase);
        phase ^= step.stage() == Plan::STAGES - 1;
      }
    }
  }
};

template <class T, class Plan>
struct sm90_consumer {
  static constexpr int TILE = Plan::TILE, SIZE = Plan::SIZE, ROUNDS = Plan::ROUNDS;

  const attention_params &params;
  const int warp;
  const attention_problem &p = params.problem;
  const int lane = warp_tile::lane(), consumer = warp / 4;
  unsigned round = ~0U, tasks = 0;

  // One lane reads a record, since only one releases it.
  template <class Field>
  DEVICE Field read_record(int offset) const {
    return shuffle(lane == 0 ? load_shared<Field>(Plan::record(round % ROUNDS, consumer) + offset) : 0, 0);
  }

  // The record of a task stays until take_task has read it.
  DEVICE order receive() {
    round++;
    mbarrier_wait(Plan::rounds().full(round % ROUNDS), round / ROUNDS % 2);
    const order next = {read_record<int>(0)};
    if (lane == 0 && !next.is_task()) mbarrier_arrive(Plan::rounds().empty(round % ROUNDS));
    return next;
  }

  // For a consumer that holds no stage between steps, and so has nothing to do when it rests.
  DEVICE order receive_work() {
    order next = receive();
    KEEP_ROLLED while (next.word == order::REST) next = receive();
    return next;
  }

  // Waits for the consumer's own tiles, and gives this warp's rows of them.
  DEVICE warp_tile take_task(order task) {
    const warp_tile own = {read_record<int>(offsetof(order_record, batch)),
                           read_record<int>(offsetof(order_record, head)), task.first_token() + warp % 4 * 16,
                           read_record<float>(offsetof(order_record, blank))};
    if (lane == 0) mbarrier_arrive(Plan::rounds().empty(round % ROUNDS));
    mbarrier_wait(Plan::owned().full(consumer), tasks++ % 2);
    return own;
  }

  // The first 16 * HELD columns of an own tile.
  template <int HELD>
  DEVICE void read_own(uint32_t (&to)[HELD][4], int which) const {
    UNROLL for (int k = 0; k < HELD; k++) {
      ldmatrix(to[k], Plan::own_tile(consumer, which) + k / 4 * SM90_OWN_TOKENS * 128 +
                          swizzled(warp % 4 * 16 + lane % 16, k % 4 * 2 + lane / 16));
    }
  }

  DEVICE void release_own() const {
    sync_warp();
    if (lane == 0) mbarrier_arrive(Plan::owned().empty(consumer));
  }

  DEVICE void await(order step, int which) const {
    mbarrier_wait(Plan::full(step.load(), which), step.load() / Plan::LOADS % 2);
  }

  DEVICE void release(order step, int which) const {
    if (lane == 0 || Plan::releasing_lanes(which) == WARP) mbarrier_arrive(Plan::empty(step.stage(), which));
  }

  // Columns 16k to 16k + 15 of a tile.
  static DEVICE uint64_t columns_of(shared_address tile, int k, int tokens = TILE) {
    return advance_descriptor(swizzled_descriptor(tile), k / 4 * tokens * 128 + k % 4 * 32);
  }

  // Starts acc = own * transpose(streamed tile), with the first columns of `own` in registers.
  template <int HELD>
  DEVICE void start_scores(float (&acc)[TILE / 2], uint32_t (&own)[HELD][4], order step, int which) const {
    const shared_address tile = Plan::streamed_tile(step.stage(), which);
    // A zero that ptxas 13.0 cannot foresee. If a loop never writes `own`, it can give those registers to
    // another wgmma of the same shape. It would also keep each descriptor of the rest in registers.
    const int zero = step.word >> 30;
    const shared_address rest = Plan::own_tile(consumer, which) + (SIZE > 128 ? zero << 10 : 0);
    UNROLL for (int k = 0; k < HELD; k++) own[k][0] |= zero;
    pin_registers(own);
    wgmma_fence();
    wgmma_rs<T, false, true>(acc, own[0], columns_of(tile, 0));
    UNROLL for (int k = 1; k < HELD; k++) wgmma_rs<T, false>(acc, own[k], columns_of(tile, k));
    UNROLL for (int k = HELD; k < SIZE / 16; k++)
        wgmma<T>(acc, columns_of(rest, k, SM90_OWN_TOKENS), columns_of(tile, k));
    wgmma_commit();
  }

  // The same with none in registers.
  DEVICE void start_scores(float (&acc)[TILE / 2], order step, int which) const {
    const shared_address own = Plan::own_tile(consumer, which),
                         tile = Plan::streamed_tile(step.stage(), which);
    wgmma_fence();
    wgmma_overwriting<T>(acc, columns_of(own, 0, SM90_OWN_TOKENS), columns_of(tile, 0));
    UNROLL for (int k = 1; k < SIZE / 16; k++)
        wgmma<T>(acc, columns_of(own, k, SM90_OWN_TOKENS), columns_of(tile, k));
    wgmma_commit();
  }

  // Starts acc += probs * streamed tile, up to 128 columns at a time. The first FIRST_BATCH slices of 16
  // tokens are a batch of their own.
  template <int FIRST_BATCH = 0>
  DEVICE void start_values(float (&acc)[SIZE / 2], uint32_t (&probs)[TILE / 16][4], order step,
                           int which) const {
    constexpr int WIDTH = SIZE < 128 ? SIZE : 128;
    const uint64_t rows = core_matrix_descriptor(Plan::streamed_tile(step.stage(), which), TILE * 128, 1024) |
                          uint64_t(1) << 62;
    pin_registers(acc);
    pin_registers(probs);
    wgmma_fence();
    UNROLL for (int k = 0; k < TILE / 16; k++) {
      if constexpr (FIRST_BATCH > 0) {
        if (k == FIRST_BATCH) {
          wgmma_commit();
          wgmma_fence();
        }
      }
      UNROLL for (int first = 0; first < SIZE; first += WIDTH) {
        wgmma_rs<T, true>(*(float(*)[WIDTH / 2])(acc + first / 2), probs[k],
                          advance_descriptor(rows, 2 * first * TILE + k * 16 * 128));
      }
    }
    wgmma_commit();
  }
};

template <class Plan, class Consumer>
DEVICE void run_pipeline(const sm90_attention_params &params) {
  const int warp = uniform_warp_index(), role = warp - Plan::CONSUMER_WARPS;
  Plan::start();
  if (role >= 0) {
    shrink_registers<Plan::CONSUMERS == 2 ? 40 : 32>();
    if (role == 0) sm90_scheduler<Plan>{params}.schedule();
    if (role == 0 || !elect_one()) return;
    if (role == 1) sm90_loader<Plan>{params}.template load_streamed<0>();
    if (role == 2) sm90_loader<Plan>{params}.template load_streamed<1>();
    if (role == 3) sm90_loader<Plan>{params}.load_own();
  } else {
    grow_registers<Plan::CONSUMERS == 2 ? 232 : Plan::CONSUMERS == 3 ? 160 : 112>();
    Consumer{{params.common, warp}}.consume();
  }
}
