// Attention's forward pass on Hopper. A consumer warpgroup keeps 64 queries and their sums in registers.
#include "attention/gpu/sm90_pipeline.cuh"

template <class T, class Plan>
struct sm90_forward : sm90_consumer<T, Plan> {
  static constexpr int TILE = Plan::TILE, SIZE = Plan::SIZE;
  static constexpr bool IS_ALONE = Plan::TEAMS == 1;

  struct task_state {
    strip queries;
    uint32_t q[SIZE / 16][4], weights[TILE / 16][4];
    float scores[TILE / 2], sums[SIZE / 2];
    online_softmax softmax;
  };

  DEVICE void weigh(task_state &t, message step) const {
    pin_sums(t.scores);
    this->release(step, 0);
    hide_keys(this->p, t.queries, step.tile() * TILE, t.scores);
    t.softmax.weigh(t.scores, this->p.scale_log2);
  }

  DEVICE void score_alone(task_state &t, message step) const {
    this->await(step, 0);
    this->start_scores(t.scores, t.q, step, 0);
    wgmma_wait<0>();
    weigh(t, step);
    round_strip<T>(t.weights, t.scores);
  }

  DEVICE void finish_mixing(task_state &t, message step) const {
    wgmma_wait<0>();
    pin_sums(t.sums);
    this->release(step, 1);
  }

  DEVICE void mix_alone(task_state &t, message step) const {
    this->await(step, 1);
    this->start_mixing(t.sums, t.weights, step, 1);
    finish_mixing(t, step);
  }

  // With several teams, one's softmax overlaps the others' products. None may hold a stage while it waits for
  // its next letter, since the loader may need that stage first.
  DEVICE message attend_in_series(task_state &t, message step) {
    KEEP_ROLLED for (; step.is_step(); step = this->receive()) {
      score_alone(t, step);
      t.softmax.rescale(t.sums);
      mix_alone(t, step);
    }
    return step;
  }

  // The two warpgroups of a lone team take turns on the tensor cores.
  DEVICE void take_turn() const {
    if (IS_ALONE) sync_threads(1 + this->warp / 4, 2 * WARPGROUP);
  }
  DEVICE void pass_turn() const {
    if (IS_ALONE) arrive_without_waiting(2 - this->warp / 4, 2 * WARPGROUP);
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
      this->start_mixing(t.sums, t.weights, previous, 1);
      pass_turn();
      wgmma_wait<1>();
      weigh(t, step);
      pin_sums(t.scores);
      finish_mixing(t, previous);
      t.softmax.rescale(t.sums);
      round_strip<T>(t.weights, t.scores);
      previous = step, step = this->receive();
    }
    mix_alone(t, previous);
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
      UNROLL for (float &sum : t.sums) sum = 0;
      if constexpr (IS_ALONE) {
        next = attend_overlapped(t, this->receive());
      } else {
        next = attend_in_series(t, this->receive());
      }
      t.softmax.template store<T>(this->p, t.queries, t.sums);
    }
    if (this->warp < 4) take_turn();
  }
};

#define ONE_TYPE(T, tile, size)                                                                          \
  KERNEL(sm90_##tile##_attention_forward_##size##_##T, sm90_attention_params, SM90_THREADS(tile, false), \
         1) {                                                                                            \
    using plan = sm90_plan<BY_ROW, tile, size, SM90_TEAMS(tile, false), 1>;                              \
    run_pipeline<plan, sm90_forward<T, plan>>(params);                                                   \
  }
#define BOTH_TYPES(...) ONE_TYPE(f16, __VA_ARGS__) ONE_TYPE(bf16, __VA_ARGS__)
BOTH_TYPES(64, 64)
BOTH_TYPES(64, 128)
BOTH_TYPES(128, 64)
BOTH_TYPES(128, 128)
