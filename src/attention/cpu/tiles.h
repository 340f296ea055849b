/* The parts of attention on the CPU. A task owns a few tokens of one side, and keeps them transposed in
 * panels, a token to a lane. So every softmax step is element-wise, and one small product serves both passes.
 */
#pragma once

#include "attention/format/problem.h"
#include "core/view.h"
#include "cpu/activation.h"

enum {
  PANEL = 2 * LANES, /* tokens */
  MOST_OWN = 64,
  MOST_STREAMED = 32,
  OWN_FLOATS = 16384, /* this and the next keep a task within its share of the stack */
  STREAMED_FLOATS = MOST_STREAMED * (128 + 16),
};

/* One element of a panel's tokens. */
typedef struct {
  vec half[2];
} panel_row;

#define FOR_EACH_HALF(half) UNROLL for (int(half) = 0; (half) < 2; (half)++)

/* Consecutive tokens of one batch entry and head. */
typedef struct {
  int batch, head, first, count;
} token_range;

/* The streamed tokens in fp32, with rows that do not fight over cache sets. */
typedef struct {
  _Alignas(64) float at[STREAMED_FLOATS];
} streamed_tile;

static inline int tile_pitch(const attention_problem *p) { return (int)round_up(p->size, 16) + 16; }

static inline int streamed_tokens(const attention_problem *p) {
  return (int)smaller(p->layout.block, p->size > 128 ? MOST_STREAMED / 2 : MOST_STREAMED);
}

/* When a task keeps this many arrays of its own tokens. */
static inline int own_tokens(const attention_problem *p, int arrays) {
  int tokens = (int)smaller(p->layout.block, MOST_OWN);
  while (arrays * tokens * p->size > OWN_FLOATS) tokens /= 2;
  return tokens;
}

ALWAYS_INLINE void multiply_rows(panel_row *c, const int rows, const float *a, int row_step, int depth_step,
                                 const panel_row *b, int depth, bool adds) {
  panel_row acc[6] = {0};
  for (int k = 0; k < depth; k++, a += depth_step) {
    UNROLL for (int row = 0; row < rows; row++) {
      const vec factor = vec_splat(a[(ptrdiff_t)row * row_step]);
      FOR_EACH_HALF(half) acc[row].half[half] = vec_fma(factor, b[k].half[half], acc[row].half[half]);
    }
  }
  UNROLL for (int row = 0; row < rows; row++) {
    FOR_EACH_HALF(half)
    c[row].half[half] = adds ? c[row].half[half] + acc[row].half[half] : acc[row].half[half];
  }
}

/* c[row] = or += the sum over k of a[row * row_step + k * depth_step] * b[k]. Sixes and fours make up `rows`.
 */
ALWAYS_INLINE void multiply(panel_row *c, int rows, const float *a, int row_step, int depth_step,
                            const panel_row *b, int depth, bool adds) {
  int row = 0;
  for (; rows - row >= 10 || rows - row == 6; row += 6)
    multiply_rows(c + row, 6, a + (ptrdiff_t)row * row_step, row_step, depth_step, b, depth, adds);
  for (; row < rows; row += 4)
    multiply_rows(c + row, 4, a + (ptrdiff_t)row * row_step, row_step, depth_step, b, depth, adds);
}

/* scores[token] = the dot products of a streamed token with a panel's. */
static __attribute__((noinline)) void score(const attention_problem *p, panel_row *scores,
                                            const streamed_tile *tile, const panel_row *own) {
  multiply(scores, streamed_tokens(p), tile->at, tile_pitch(p), 1, own, p->size, false);
}

/* Adds the streamed tokens to a panel's accumulators, by weight. */
static __attribute__((noinline)) void multiply_values(const attention_problem *p, panel_row *acc,
                                                      const streamed_tile *tile, const panel_row *probs) {
  multiply(acc, p->size, tile->at, 1, tile_pitch(p), probs, streamed_tokens(p), true);
}

static inline bool key_is_hidden(const attention_problem *p, int batch, int key) {
  const thin_tensor *mask = &p->key_mask;
  return key >= p->lengths[BY_COLUMN] ||
         (mask->data && !((const uint8_t *)mask->data)[matrix_offset(mask, batch, key)]);
}

/* Tokens past the end are zeros. */
static void load_streamed(const attention_problem *p, streamed_tile *tile, const thin_tensor *from,
                          token_range tokens) {
  const thin_tensor source = *from;
  const int size = p->size, pitch = tile_pitch(p);
  for (int row = 0; row < tokens.count; row++) {
    const bool is_real = tokens.first + row < source.shape[2];
    const int64_t start = token_offset(&source, tokens.batch, tokens.head, tokens.first + row);
    for (int at = 0; at < size; at += LANES) {
      vec_store(&tile->at[row * pitch + at],
                is_real ? vec_load_strided(source.data, source.dtype, start + at * source.strides[3],
                                           source.strides[3], size - at)
                        : vec_splat(0));
    }
  }
}

/* Where element 0 of an own token lies. The rest follow PANEL floats apart. */
static inline int own_place(int size, int token) { return token / PANEL * size * PANEL + token % PANEL; }

static void load_own(panel_row *panels, const thin_tensor *from, token_range tokens) {
  const thin_tensor source = *from;
  const int size = (int)source.shape[3], real = (int)smaller(tokens.count, source.shape[2] - tokens.first);
  if (real < tokens.count) memset(panels, 0, sizeof(float) * (size_t)(tokens.count * size));
  for (int token = 0; token < real; token++) {
    const int64_t start = token_offset(&source, tokens.batch, tokens.head, tokens.first + token);
    float *to = (float *)panels + own_place(size, token);
    for (ptrdiff_t at = 0; at < size; at++)
      to[at * PANEL] = load_float(source.data, source.dtype, start + at * source.strides[3]);
  }
}

/* Writes each token times its factor. A factor of zero gives zeros, whatever the accumulators hold. */
static void store_own(const thin_tensor *to, const panel_row *panels, token_range tokens,
                      const float *factors) {
  const thin_tensor target = *to;
  const int size = (int)target.shape[3];
  for (int token = 0; token < tokens.count && tokens.first + token < target.shape[2]; token++) {
    const int64_t start = token_offset(&target, tokens.batch, tokens.head, tokens.first + token);
    const float *from = (const float *)panels + own_place(size, token), factor = factors[token];
    for (ptrdiff_t at = 0; at < size; at++)
      store_float(target.data, target.dtype, start + at * target.strides[3],
                  factor == 0 ? 0 : factor * from[at * PANEL]);
  }
}

/* Sets the scores that the causal rule or padding hides to -infinity. `side` is that of the panel. */
static inline void apply_mask(const attention_problem *p, panel_row *scores, layout_side side,
                              int panel_first, token_range streamed) {
  static const float counting[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const int first_query = side == BY_ROW ? panel_first : streamed.first;
  const int last_key = (side == BY_ROW ? streamed.first + streamed.count : panel_first + PANEL) - 1;
  if (last_key <= last_key_seen(p, first_query) && !(side == BY_ROW && p->key_mask.data)) return;
  for (int row = 0; row < streamed.count; row++) {
    const int token = streamed.first + row;
    const bool is_hidden = side == BY_ROW && key_is_hidden(p, streamed.batch, token);
    const int edge = is_hidden ? PANEL : token - panel_first + (side == BY_ROW ? -p->diagonal : p->diagonal);
    FOR_EACH_HALF(half) {
      const vec lanes = vec_load(counting) + (float)(half * LANES);
      const ivec hidden = side == BY_ROW ? lanes < (float)edge : lanes > (float)edge;
      scores[row].half[half] = vec_select(hidden, vec_splat(-INFINITY), scores[row].half[half]);
    }
  }
}

/* One step of the online softmax: turns scores into probabilities, and rescales what came before. */
static inline void update_softmax(const attention_problem *p, panel_row *scores, panel_row *top,
                                  panel_row *total, panel_row *acc) {
  const int count = streamed_tokens(p), size = p->size;
  const float scale = p->scale;
  FOR_EACH_HALF(half) {
    vec peak = top->half[half], sum = {0};
    for (int row = 0; row < count; row++) {
      const vec scaled = scores[row].half[half] *= scale;
      peak = vec_select(scaled > peak, scaled, peak);
    }
    for (int row = 0; row < count; row++)
      sum += scores[row].half[half] = vec_exp(scores[row].half[half] - peak);
    const vec correction = vec_exp(top->half[half] - peak);
    for (int at = 0; at < size; at++) acc[at].half[half] *= correction;
    total->half[half] = vec_fma(total->half[half], correction, sum);
    top->half[half] = peak;
  }
}
