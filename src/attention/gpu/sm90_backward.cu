// Attention's backward pass on Hopper, as two kernels: one owns queries and one owns keys. Both compute the
// probabilities afresh, which spares the atomic additions that one kernel would need. sm90_plan.cuh draws
// the warps and shared memory.
#include "attention/gpu/sm90_pipeline.cuh"

constexpr int STEP_VALUES = SM90_BACKWARD_TILE / 2, STEP_OPERANDS = SM90_BACKWARD_TILE / 16;

template <int SIDE, int SIZE>
using backward_plan =
    sm90_plan<SIDE, SM90_BACKWARD_TILE, SIZE, SM90_BACKWARD_CONSUMERS, SIDE == BY_ROW ? 3 : 2>;

template <class T, int SIZE>
struct sm90_query_gradient : sm90_consumer<T, backward_plan<BY_ROW, SIZE>> {
  struct task_state {
    warp_tile queries;
    row_statistics statistics;
    uint32_t q[SIZE / 16][4], d_o[SIZE / 16][4];
    float dq[SIZE / 2];
  };

  // Also leaves the statistics for the kernel that owns keys.
  DEVICE void begin_task(task_state &t, order task) {
    const warp_tile queries = t.queries = this->take_task(task);
    uint32_t o[SIZE / 16][4];
    this->read_own(t.q, 0);
    this->read_own(t.d_o, 1);
    this->read_own(o, 2);
    this->release_own();
    UNROLL for (int half = 0; half < 2; half++) {
      float dot = 0;
      UNROLL for (int k = 0; k < SIZE / 16; k++) dot += dot_product<T>(o[k], t.d_o[k], half, 2);
      t.statistics.of[half] = query_statistics::find(this->p, queries.batch, queries.head,
                                                     queries.token(half), sum_of_lanes<4>(dot));
    }
    UNROLL for (int half = 0; half < 2; half++) {
      if (this->lane % 4 == 0)
        t.statistics.of[half].store(this->params, queries.batch, queries.head, queries.token(half));
    }
    UNROLL for (float &sum : t.dq) sum = 0;
  }

  DEVICE void add_step(task_state &t, order step) const {
    float probs[STEP_VALUES], d_scores[STEP_VALUES];
    uint32_t rounded[STEP_OPERANDS][4];
    this->await(step, 0);
    this->start_scores(probs, t.q, step, 0);
    this->await(step, 1);
    this->start_scores(d_scores, t.d_o, step, 1);
    wgmma_wait<1>();
    pin_registers(probs);
    mask_keys(this->p, t.queries, step.tile() * SM90_BACKWARD_TILE, probs);
    scores_to_probs(probs, t.statistics, this->p.scale_log2);
    wgmma_wait<0>();
    pin_registers(d_scores);
    this->release(step, 1);
    through_softmax(d_scores, probs, t.statistics);
    round_tile<T>(rounded, d_scores);
    this->start_values(t.dq, rounded, step, 0);
    wgmma_wait<0>();
    pin_registers(t.dq);
    this->release(step, 0);
  }

  DEVICE void consume() {
    KEEP_ROLLED for (order next = this->receive(); next.is_task();) {
      task_state t;
      begin_task(t, next);
      KEEP_ROLLED while ((next = this->receive_work()).is_step()) add_step(t, next);
      store_query_gradient<T>(this->p, t.queries, t.dq);
    }
  }
};

// Its accumulators fill the registers, so k and v stay in shared memory.
template <class T, int SIZE>
struct sm90_key_gradients : sm90_consumer<T, backward_plan<BY_COLUMN, SIZE>> {
  DEVICE void add_step(const warp_tile &keys, float (&dk)[SIZE / 2], float (&dv)[SIZE / 2],
                       order step) const {
    const column_statistics statistics(backward_plan<BY_COLUMN, SIZE>::statistics(step.stage()));
    float probs[STEP_VALUES], d_scores[STEP_VALUES];
    uint32_t rounded_probs[STEP_OPERANDS][4], rounded_d_scores[STEP_OPERANDS][4];
    this->await(step, 0);
    this->start_scores(probs, step, 0);
    this->await(step, 1);
    this->start_scores(d_scores, step, 1);
    wgmma_wait<1>();
    pin_registers(probs);
    mask_queries(this->p, keys, step.tile() * SM90_BACKWARD_TILE, probs);
    scores_to_probs(probs, statistics, this->p.scale_log2);
    round_tile<T>(rounded_probs, probs);
    this->start_values(dv, rounded_probs, step, 1);
    wgmma_wait<1>();
    pin_registers(d_scores);
    through_softmax(d_scores, probs, statistics);
    round_tile<T>(rounded_d_scores, d_scores);
    this->start_values(dk, rounded_d_scores, step, 0);
    wgmma_wait<1>();
    this->release(step, 1);
    wgmma_wait<0>();
    pin_registers(dk);
    pin_registers(dv);
    this->release(step, 0);
  }

  DEVICE void consume() {
    KEEP_ROLLED for (order next = this->receive(); next.is_task();) {
      const warp_tile keys = this->take_task(next);
      float dk[SIZE / 2] = {}, dv[SIZE / 2] = {};
      KEEP_ROLLED while ((next = this->receive_work()).is_step()) add_step(keys, dk, dv, next);
      this->release_own();
      store_key_gradients<T>(this->p, keys, dk, dv);
    }
  }
};

#define ONE_TYPE(T, name, side, size)                                      \
  KERNEL(sm90_64_attention_##name##_##size##_##T, sm90_attention_params,   \
         SM90_THREADS(SM90_BACKWARD_CONSUMERS), 1) {                       \
    run_pipeline<backward_plan<side, size>, sm90_##name<T, size>>(params); \
  }
FOR_16_BIT(ONE_TYPE, query_gradient, BY_ROW, 64)
FOR_16_BIT(ONE_TYPE, query_gradient, BY_ROW, 128)
FOR_16_BIT(ONE_TYPE, key_gradients, BY_COLUMN, 64)
FOR_16_BIT(ONE_TYPE, key_gradients, BY_COLUMN, 128)
