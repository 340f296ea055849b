// Attention's backward pass on Hopper, as two kernels: one owns queries and one owns keys. Both work out the
// weights afresh, which spares the atomic sums that one kernel would need.
#include "attention/sm90_pipeline.cuh"

constexpr int BACKWARD_TILE = 64;

template <int SIDE, int SIZE>
using backward_plan = sm90_plan<SIDE, BACKWARD_TILE, SIZE, 2, 2>;

template <class T, int SIZE>
struct sm90_query_gradient : sm90_consumer<T, backward_plan<BY_ROW, SIZE>> {
  DEVICE void consume() {
    const attention_problem &p = this->p;
    KEEP_ROLLED for (message step = this->receive(); step.word == message::NEW_TASK;) {
      const strip queries = this->take_task();
      const row_statistics statistics(this->params, queries);
      uint32_t q[SIZE / 16][4], d_o[SIZE / 16][4];
      this->read_own(q, 0);
      this->read_own(d_o, 1);
      this->release_own();
      float dq[SIZE / 2] = {};
      step = this->receive();
      KEEP_ROLLED while (step.is_step()) {
        float weights[BACKWARD_TILE / 2], slopes[BACKWARD_TILE / 2];
        uint32_t rounded[BACKWARD_TILE / 16][4];
        this->await(step, 0);
        this->start_scores(weights, q, step, 0);
        this->await(step, 1);
        this->start_scores(slopes, d_o, step, 1);
        wgmma_wait<1>();
        pin_sums(weights);
        hide_keys(p, queries, step.tile() * BACKWARD_TILE, weights);
        scores_to_weights(weights, statistics, p.scale_log2);
        pin_sums(weights);
        wgmma_wait<0>();
        pin_sums(slopes);
        this->release(step, 1);
        through_softmax(slopes, weights, statistics);
        round_strip<T>(rounded, slopes);
        this->start_mixing(dq, rounded, step, 0);
        wgmma_wait<0>();
        pin_sums(dq);
        this->release(step, 0);
        step = this->receive();
      }
      store_strip<T>(p.dq, queries, dq, {p.scale, p.scale});
    }
  }
};

// Its sums fill the registers, so k and v stay in shared memory.
template <class T, int SIZE, bool EARLY = false>
struct sm90_key_gradients : sm90_consumer<T, backward_plan<BY_COLUMN, SIZE>> {
  DEVICE void consume() {
    const attention_problem &p = this->p;
    KEEP_ROLLED for (message step = this->receive(); step.word == message::NEW_TASK;) {
      const strip keys = this->take_task();
      float dk[SIZE / 2] = {}, dv[SIZE / 2] = {};
      step = this->receive();
      KEEP_ROLLED while (step.is_step()) {
        const column_statistics statistics(backward_plan<BY_COLUMN, SIZE>::statistics(step.stage()));
        float weights[BACKWARD_TILE / 2], slopes[BACKWARD_TILE / 2];
        uint32_t rounded_weights[BACKWARD_TILE / 16][4], rounded_slopes[BACKWARD_TILE / 16][4];
        this->await(step, 0);
        this->start_scores(weights, step, 0);
        this->await(step, 1);
        this->start_scores(slopes, step, 1);
        wgmma_wait<1>();
        pin_sums(weights);
        hide_queries(p, keys, step.tile() * BACKWARD_TILE, weights);
        scores_to_weights(weights, statistics, p.scale_log2);
        if constexpr (EARLY) {
          round_strip<T>(rounded_weights, weights);
          this->start_mixing(dv, rounded_weights, step, 1);
          wgmma_wait<1>();
          pin_sums(slopes);
          through_softmax(slopes, weights, statistics);
          round_strip<T>(rounded_slopes, slopes);
          this->start_mixing(dk, rounded_slopes, step, 0);
          wgmma_wait<1>();
          this->release(step, 1);
          const message next = step;
          wgmma_wait<0>();
          pin_sums(dk);
          pin_sums(dv);
          this->release(next, 0);
          step = this->receive();
          continue;
        }
        pin_sums(weights);
        wgmma_wait<0>();
        pin_sums(slopes);
        through_softmax(slopes, weights, statistics);
        round_strip<T>(rounded_weights, weights);
        round_strip<T>(rounded_slopes, slopes);
        this->start_mixing(dk, rounded_slopes, step, 0);
        this->start_mixing(dv, rounded_weights, step, 1);
        wgmma_wait<1>();
        this->release(step, 0);
        wgmma_wait<0>();
        pin_sums(dk);
        pin_sums(dv);
        this->release(step, 1);
        step = this->receive();
      }
      this->release_own();
      store_key_gradients<T>(p, keys, dk, dv);
    }
  }
};

#define ONE(name, side, T, size)                                                          \
  KERNEL(sm90_attention_##name##_##size##_##T, sm90_attention_params, 3 * WARPGROUP, 1) { \
    run_pipeline<backward_plan<side, size>, sm90_##name<T, size>>(params); \
  }
#define ALL(name, side) ONE(name, side, bf16, 128) ONE(name, side, f16, 64)
ALL(query_gradient, BY_ROW)
ALL(key_gradients, BY_COLUMN)
template <class T, int SIZE> using sm90_early = sm90_key_gradients<T, SIZE, true>;
ALL(early, BY_COLUMN)
