// Attention's forward pass on Hopper. A consumer keeps 64 queries and their accumulators in registers.
// sm90_plan.cuh draws the warps and shared memory.
//
// A consumer multiplies this step's keys and the last step's values together. Its softmax then overlaps the
// products of the others:
//
//     consumer 0    | q k1, p0 v0 | softmax 1   |             | q k2, p1 v1 |
//     consumer 1                  | q k1, p0 v0 | softmax 1   |
//     consumer 2                                | q k1, p0 v0 | softmax 1   |
#include "attention/gpu/sm90_pipeline.cuh"

template <class T, class Plan>
struct sm90_forward : sm90_consumer<T, Plan> {
  static constexpr int TILE = Plan::TILE, SIZE = Plan::SIZE, SLICES = TILE / 16;

  // How many sixteens of q's columns have room in the registers. The rest stay in shared memory.
  static constexpr int HELD = SIZE == 64 ? 1 : TILE == 128 ? 8 : 4;
  static constexpr bool HOLDS_ALL = 16 * HELD == SIZE;

  // With wide tiles, too few consumers share the tensor cores to hide each other's latencies. So each waits
  // for its next tiles, and starts its softmax, while its own products still run. It then holds the stages of
  // two rounds. The two halves of one line load one tile a round between them.
  static constexpr bool LOOKS_AHEAD = TILE == 128;
  static constexpr int EARLY_SLICES = LOOKS_AHEAD ? SLICES / 2 : 0;
  static_assert(!LOOKS_AHEAD || Plan::STAGES >= 2 * (Plan::CONSUMERS == 2 ? 1 : Plan::CONSUMERS));

  // Of a lane's probabilities in one step. It keeps each of them well within fp16.
  static constexpr float LARGEST_SUM = 4096;

  struct task_state {
    warp_tile queries;
    int first_masked;  // tiles before this one need no mask
    uint32_t q[HELD][4], probs[SLICES][4];
    float scores[TILE / 2], acc[SIZE / 2];
    online_softmax softmax;
  };

  DEVICE void await_both(order step, order previous) const {
    this->await(step, 0);
    this->await(previous, 1);
  }

  DEVICE order look_ahead(order step) {
    const order next = this->receive();
    if (LOOKS_AHEAD && next.is_step()) await_both(next, step);
    return next;
  }

  DEVICE void finish_keys(task_state &t, order step) const {
    pin_registers(t.scores);
    this->release(step, 0);
    if (step.tile() >= t.first_masked) mask_keys(this->p, t.queries, step.tile() * TILE, t.scores);
  }

  DEVICE void finish_values(task_state &t, order step) const {
    wgmma_wait<0>();
    pin_registers(t.acc);
    this->release(step, 1);
  }

  // Turns the scores of some slices of 16 keys into rounded probabilities, and gives their sum in each row.
  template <int BEGIN, int END>
  DEVICE packet<float, 2> exponentiate(task_state &t) const {
    packet<float, 2> sums = {};
    UNROLL for (int at = 4 * BEGIN; at < 4 * END; at++) {
      const float even = t.softmax.weight(t.scores[2 * at], at % 2, this->p.scale_log2),
                  odd = t.softmax.weight(t.scores[2 * at + 1], at % 2, this->p.scale_log2);
      sums.at[at % 2] = (at < 4 * BEGIN + 2 ? even : sums.at[at % 2] + even) + odd;
      t.probs[at / 4][at % 4] = round_pair<T>(even, odd);
    }
    return sums;
  }

  // The softmax of some slices, with no search for the largest score. A reference that is too low shows in
  // the sums, and only then is it moved and the step's work done again.
  template <int BEGIN, int END>
  DEVICE void weigh(task_state &t) const {
    packet<float, 2> sums = exponentiate<BEGIN, END>(t);
    if (warp_ballot(fmaxf(sums.at[0], sums.at[1]) > LARGEST_SUM)) {
      if (END < SLICES) wgmma_wait<0>();
      pin_registers(t.acc);
      t.softmax.move_references(online_softmax::find_tops(t.scores, this->p.scale_log2));
      t.softmax.rescale(t.acc);
      if constexpr (BEGIN > 0) exponentiate<0, BEGIN>(t);
      sums = exponentiate<BEGIN, END>(t);
    }
    UNROLL for (int half = 0; half < 2; half++) t.softmax.total[half] += sums.at[half];
  }

  // Takes steps until another order comes, and gives that.
  DEVICE order attend(task_state &t, order previous) {
    this->await(previous, 0);
    this->start_scores(t.scores, t.q, previous, 0);
    order step = look_ahead(previous);
    wgmma_wait<0>();
    finish_keys(t, previous);
    t.softmax.update_softmax(t.scores, this->p.scale_log2);
    t.softmax.rescale(t.acc);
    round_tile<T>(t.probs, t.scores);
    KEEP_ROLLED while (step.is_step()) {
      if (!LOOKS_AHEAD) await_both(step, previous);
      this->start_scores(t.scores, t.q, step, 0);
      this->template start_values<EARLY_SLICES>(t.acc, t.probs, previous, 1);
      const order next = look_ahead(step);
      if constexpr (LOOKS_AHEAD) {
        wgmma_wait<1>();
        finish_keys(t, step);
        weigh<0, EARLY_SLICES>(t);
        finish_values(t, previous);
      } else {
        finish_values(t, previous);
        finish_keys(t, step);
      }
      weigh<EARLY_SLICES, SLICES>(t);
      previous = step, step = next;
    }
    this->await(previous, 1);
    this->start_values(t.acc, t.probs, previous, 1);
    finish_values(t, previous);
    return step;
  }

  DEVICE void consume() {
    KEEP_ROLLED for (order next = this->receive(); next.is_task();) {
      task_state t;
      t.queries = this->take_task(next);
      t.first_masked = this->p.key_mask.data ? 0 : (last_key_seen(&this->p, t.queries.first) + 1) / TILE;
      t.softmax.start(t.queries);
      this->read_own(t.q, 0);
      if (HOLDS_ALL) this->release_own();
      UNROLL for (float &sum : t.acc) sum = 0;
      // Without the shuffle, ptxas no longer sees that the lanes agree, and gives up its uniform registers.
      KEEP_ROLLED for (next = this->receive(); next.is_step() || next.word == order::REST;) {
        next = next.is_step() ? order{shuffle(attend(t, next).word, 0)} : this->receive();
      }
      if (!HOLDS_ALL) this->release_own();
      t.softmax.template store<T>(this->p, t.queries, t.acc);
    }
  }
};

#define ONE_TYPE(T, tile, size)                                                        \
  KERNEL(sm90_##tile##_attention_forward_##size##_##T, sm90_attention_params,          \
         SM90_THREADS(SM90_FORWARD_CONSUMERS(tile, size)), 1) {                        \
    using plan = sm90_plan<BY_ROW, tile, size, SM90_FORWARD_CONSUMERS(tile, size), 1>; \
    run_pipeline<plan, sm90_forward<T, plan>>(params);                                 \
  }
FOR_16_BIT(ONE_TYPE, 64, 64)
FOR_16_BIT(ONE_TYPE, 64, 128)
FOR_16_BIT(ONE_TYPE, 64, 256)
FOR_16_BIT(ONE_TYPE, 128, 64)
FOR_16_BIT(ONE_TYPE, 128, 128)
