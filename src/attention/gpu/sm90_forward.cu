// Attention's forward pass on Hopper. A consumer warpgroup keeps 64 queries and their accumulators in
// registers. sm90_pipeline.cuh draws the warps and shared memory.
#include "attention/gpu/sm90_pipeline.cuh"

template <class T, class Plan>
struct sm90_forward : sm90_consumer<T, Plan> {
  static constexpr int TILE = Plan::TILE, SIZE = Plan::SIZE;
  static constexpr bool IS_ALONE = Plan::CONSUMERS == 1;

  struct task_state {
    warp_tile queries;
    uint32_t q[SIZE / 16][4], probs[TILE / 16][4];
    float scores[TILE / 2], acc[SIZE / 2];
    online_softmax softmax;
  };

  DEVICE void update_softmax(task_state &t, message step) const {
    pin_registers(t.scores);
    this->release(step, 0);
    mask_keys(this->p, t.queries, step.tile() * TILE, t.scores);
    t.softmax.update_softmax(t.scores, this->p.scale_log2);
  }

  DEVICE void score_alone(task_state &t, message step) const {
    this->await(step, 0);
    this->start_scores(t.scores, t.q, step, 0);
    wgmma_wait<0>();
    update_softmax(t, step);
    round_tile<T>(t.probs, t.scores);
  }

  DEVICE void finish_values(task_state &t, message step) const {
    wgmma_wait<0>();
    pin_registers(t.acc);
    this->release(step, 1);
  }

  DEVICE void multiply_values_alone(task_state &t, message step) const {
    this->await(step, 1);
    this->start_values(t.acc, t.probs, step, 1);
    finish_values(t, step);
  }

  // With several consumers, one's softmax overlaps the others' products. None may hold a stage while it waits
  // for its next message, since the producer may need that stage first.
  DEVICE message attend_in_series(task_state &t, message step) {
    KEEP_ROLLED for (; step.is_step(); step = this->receive()) {
      score_alone(t, step);
      t.softmax.rescale(t.acc);
      multiply_values_alone(t, step);
    }
    return step;
  }

  // The two warpgroups of a lone consumer take turns on the tensor cores.
  DEVICE void take_turn() const {
    if (IS_ALONE) sync_threads(1 + this->warp / 4, 2 * WARPGROUP);
  }
  DEVICE void pass_turn() const {
    if (IS_ALONE) arrive_threads(2 - this->warp / 4, 2 * WARPGROUP);
  }

  // Each step's softmax also overlaps the previous step's second product.
  DEVICE message attend_overlapped(task_state &t, message previous) {
    if (!previous.is_step()) return previous;
    score_alone(t, previous);
    message step = this->receive();
    KEEP_ROLLED while (step.is_step()) {
      this->await(step, 0);
      this->await(previous, 1);
      take_turn();
      this->start_scores(t.scores, t.q, step, 0);
      this->start_values(t.acc, t.probs, previous, 1);
      pass_turn();
      wgmma_wait<1>();
      update_softmax(t, step);
      pin_registers(t.scores);
      finish_values(t, previous);
      t.softmax.rescale(t.acc);
      round_tile<T>(t.probs, t.scores);
      previous = step, step = this->receive();
    }
    multiply_values_alone(t, previous);
    return step;
  }

  DEVICE void consume() {
    if (this->warp >= 4) pass_turn();
    KEEP_ROLLED for (message next = this->receive(); next.word == message::NEW_TASK;) {
      task_state t;
      t.queries = this->take_task();
      t.softmax.start(t.queries);
      this->read_own(t.q, 0);
      this->release_own();
      UNROLL for (float &sum : t.acc) sum = 0;
      if constexpr (IS_ALONE) {
        next = attend_overlapped(t, this->receive());
      } else {
        next = attend_in_series(t, this->receive());
      }
      t.softmax.template store<T>(this->p, t.queries, t.acc);
    }
    if (this->warp < 4) take_turn();
  }
};

#define ONE_TYPE(T, tile, size)                                                                          \
  KERNEL(sm90_##tile##_attention_forward_##size##_##T, sm90_attention_params, SM90_THREADS(tile, false), \
         1) {                                                                                            \
    using plan = sm90_plan<BY_ROW, tile, size, SM90_CONSUMERS(tile, false), 1>;                          \
    run_pipeline<plan, sm90_forward<T, plan>>(params);                                                   \
  }
FOR_16_BIT(ONE_TYPE, 64, 64)
FOR_16_BIT(ONE_TYPE, 64, 128)
FOR_16_BIT(ONE_TYPE, 128, 64)
FOR_16_BIT(ONE_TYPE, 128, 128)
