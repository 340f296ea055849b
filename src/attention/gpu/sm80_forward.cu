// Attention's forward pass with mma, for any block size and head size.
#include "attention/gpu/sm80_pipeline.cuh"

template <class T, int SIZE>
DEVICE void attend(const attention_params &params) {
  const sm80_pipeline<T, BY_ROW, SIZE> pipe(params, block_index());
  const attention_problem &p = params.problem;
  const warp_tile &queries = pipe.own;
  if (!pipe.has_work()) return;

  uint32_t q[SIZE / 16][4];
  UNROLL for (int half = 0; half < 2; half++) {
    const uint32_t *row = (const uint32_t *)p.q.data + pipe.lane % 4 +
                          token_offset(&p.q, queries.batch, queries.head, queries.token(half)) / 2;
    const int pieces = queries.token(half) < p.lengths[BY_ROW] ? p.size / 8 : 0;
    UNROLL for (int at = 0; at < SIZE / 8; at++) q[at / 2][at % 2 * 2 + half] =
        at < pieces ? load_global(row + 4 * at) : 0;
  }

  float acc[SIZE / 2] = {};
  online_softmax softmax;
  softmax.start(queries);
  pipe.for_each_step(queries.head, [&](const pipeline_step &step) {
    float scores[8 * SM80_SLICES(SIZE)] = {};
    UNROLL for (int k = 0; k < SIZE / 16; k++) pipe.score(scores, q[k], pipe.tile(step, 0), k);
    pipe.apply_mask(scores, step);
    softmax.update_softmax(scores, p.scale_log2);
    softmax.rescale(acc);
    pipe.multiply_values(acc, scores, pipe.tile(step, 1));
  });
  softmax.store<T>(p, queries, acc);
}

#define ONE_TYPE(T, size, blocks) \
  KERNEL(sm80_attention_forward_##size##_##T, attention_params, 4 * WARP, blocks) { attend<T, size>(params); }
FOR_16_BIT(ONE_TYPE, 64, 4)
FOR_16_BIT(ONE_TYPE, 128, 3)
FOR_16_BIT(ONE_TYPE, 256, 1)
