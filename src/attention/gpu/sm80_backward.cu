// Attention's backward pass with mma: one kernel owns queries, and one owns keys.
#include "attention/gpu/sm80_pipeline.cuh"

template <int SIZE>
using step_values = float[8 * SM80_SLICES(SIZE)];

template <class T, int SIDE, int SIZE>
struct sm80_backward : sm80_pipeline<T, SIDE, SIZE> {
  using base = sm80_pipeline<T, SIDE, SIZE>;
  using base::base;

  DEVICE void copy_own() const {
    KEEP_ROLLED for (int slice = 0; slice < this->own_count / 16;
                     slice++) this->copy_pair(base::own_slice(slice, 0), base::SLICE_BYTES, SIDE,
                                              this->own.batch, this->own.head, this->own_first + 16 * slice);
    cp_async_commit();
  }

  // The probabilities of a step, and the gradients of its scores.
  template <class Statistics>
  DEVICE void differentiate(step_values<SIZE> &probs, step_values<SIZE> &d_scores, const pipeline_step &step,
                            const Statistics &statistics) const {
    UNROLL for (int k = 0; k < SIZE / 16; k++) {
      UNROLL for (int which = 0; which < 2; which++) {
        uint32_t a[4];
        ldmatrix(a, base::piece_of(base::own_slice(this->warp, which), this->lane % 16, k, this->lane / 16));
        this->score(which ? d_scores : probs, a, this->tile(step, which), k);
      }
    }
    this->apply_mask(probs, step);
    scores_to_probs(probs, statistics, this->p.scale_log2);
    through_softmax(d_scores, probs, statistics);
  }
};

template <class T, int SIZE>
DEVICE void query_gradient(const attention_params &params) {
  const sm80_backward<T, BY_ROW, SIZE> pipe(params, block_index());
  if (!pipe.has_work()) return;
  pipe.copy_own();
  row_statistics statistics;
  UNROLL for (int half = 0; half < 2; half++) statistics.of[half] =
      query_statistics::load(params, pipe.own.batch, pipe.own.head, pipe.own.token(half));
  float dq[SIZE / 2] = {};
  pipe.for_each_step(pipe.own.head, [&](const pipeline_step &step) {
    step_values<SIZE> probs = {}, d_scores = {};
    pipe.differentiate(probs, d_scores, step, statistics);
    pipe.multiply_values(dq, d_scores, pipe.tile(step, 0));
  });
  store_query_gradient<T>(pipe.p, pipe.own, dq);
}

template <class T, int SIZE>
DEVICE void key_gradients(const attention_params &params) {
  constexpr int COLUMNS = SIZE < SM80_KEY_COLUMNS ? SIZE : SM80_KEY_COLUMNS, PASSES = SIZE / COLUMNS;
  const sm80_backward<T, BY_COLUMN, SIZE> pipe(params, block_index() / PASSES);
  const int first_column = block_index() % PASSES * COLUMNS, group = pipe.p.group;
  if (!pipe.has_work()) return;
  pipe.copy_own();
  float dk[COLUMNS / 2] = {}, dv[COLUMNS / 2] = {};
  KEEP_ROLLED for (int head = pipe.own.head * group; head < (pipe.own.head + 1) * group; head++) {
    pipe.for_each_step(head, [&](const pipeline_step &step) {
      step_values<SIZE> probs = {}, d_scores = {};
      pipe.differentiate(probs, d_scores, step, column_statistics(pipe.statistics(step)));
      pipe.multiply_values(dk, d_scores, pipe.tile(step, 0) + first_column / 64 * pipe.PANEL_BYTES);
      pipe.multiply_values(dv, probs, pipe.tile(step, 1) + first_column / 64 * pipe.PANEL_BYTES);
    });
  }
  store_key_gradients<T>(pipe.p, pipe.own, dk, dv, first_column);
}

#define ONE(name, T, size) \
  KERNEL(sm80_attention_##name##_##size##_##T, attention_params, 4 * WARP, 1) { name<T, size>(params); }
#define ONE_SIZE(size)           \
  ONE(query_gradient, f16, size) \
  ONE(query_gradient, bf16, size) ONE(key_gradients, f16, size) ONE(key_gradients, bf16, size)
ONE_SIZE(64)
ONE_SIZE(128)
ONE_SIZE(256)
