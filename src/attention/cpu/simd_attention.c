/* Attention and its gradients on the CPU. */
#include <float.h>

#include "attention/attention.h"
#include "attention/cpu/tiles.h"
#include "cpu/cpu.h"

enum { MOST_PANELS = MOST_OWN / PANEL };

typedef struct pass pass;
struct pass {
  const attention_problem *p;
  float *deltas; /* [batch][heads][queries]: sum(o * d_o) - d_lse */
  layout_side side;
  int own_count;
  void (*run)(const pass *, token_range own);
};

/* Goes through the streamed tokens that a task's own meet in one head of the layout. */
typedef struct {
  entry_span line;
  token_range tokens;
  int at;
} stream;

static stream open_stream(const pass *job, token_range own, int head) {
  const attention_problem *p = job->p;
  return (stream){visible_entries(p, job->side, own.batch, head, own.first, own.count),
                  {own.batch, job->side == BY_ROW ? head / p->group : head, 0, streamed_tokens(p)},
                  0};
}

/* Loads the next tokens of both operands. False at the end. */
static bool advance(const pass *job, stream *from, streamed_tile tiles[2]) {
  const attention_problem *p = job->p;
  const int parts = p->layout.block / from->tokens.count;
  if (from->at == from->line.count * parts) return false;
  from->tokens.first =
      (from->line.entries[from->at / parts].index * parts + from->at % parts) * from->tokens.count;
  from->at++;
  for (int which = 0; which < 2; which++)
    load_streamed(p, &tiles[which], attention_operand(p, 1 - (int)job->side, which), from->tokens);
  return true;
}

/* ---- Forward ---- */

static void attend(const pass *job, token_range own) {
  const attention_problem *p = job->p;
  panel_row q[OWN_FLOATS / PANEL], *acc = q + (ptrdiff_t)own.count / PANEL * p->size;
  panel_row scores[MOST_STREAMED], tops[MOST_PANELS], totals[MOST_PANELS] = {0};
  streamed_tile tiles[2];
  load_own(q, &p->q, own);
  memset(acc, 0, sizeof(float) * (size_t)(own.count * p->size));
  for (int panel = 0; panel < MOST_PANELS; panel++)
    tops[panel] = (panel_row){{vec_splat(-FLT_MAX), vec_splat(-FLT_MAX)}};
  for (stream keys = open_stream(job, own, own.head); advance(job, &keys, tiles);) {
    for (int panel = 0, start = 0; panel < own.count / PANEL; panel++, start += p->size) {
      score(p, scores, &tiles[0], q + start);
      apply_mask(p, scores, BY_ROW, own.first + panel * PANEL, keys.tokens);
      update_softmax(p, scores, &tops[panel], &totals[panel], acc + start);
      multiply_values(p, acc + start, &tiles[1], scores);
    }
  }
  float factors[MOST_OWN];
  for (int token = 0; token < own.count && own.first + token < p->lengths[BY_ROW]; token++) {
    const float top = ((const float *)tops)[token], total = ((const float *)totals)[token];
    factors[token] = total == 0 ? 0 : 1 / total;
    if (p->lse.data)
      ((float *)p->lse.data)[token_offset(&p->lse, own.batch, own.head, own.first + token)] =
          top + logf(total);
  }
  store_own(&p->o, acc, own, factors);
}

/* ---- Backward ---- */

static void find_deltas(int64_t begin, int64_t end, void *argument) {
  const pass *job = argument;
  const attention_problem *p = job->p;
  for (int64_t item = begin; item < end; item++) {
    const int plane = (int)(item / p->lengths[BY_ROW]), query = (int)(item % p->lengths[BY_ROW]);
    const int batch = plane / p->heads, head = plane % p->heads;
    const int64_t o = token_offset(&p->o, batch, head, query),
                  d_o = token_offset(&p->d_o, batch, head, query);
    vec acc = {0};
    for (int at = 0; at < p->size; at += LANES) {
      acc +=
          vec_load_strided(p->o.data, p->o.dtype, o + at * p->o.strides[3], p->o.strides[3], p->size - at) *
          vec_load_strided(p->d_o.data, p->o.dtype, d_o + at * p->d_o.strides[3], p->d_o.strides[3],
                           p->size - at);
    }
    float delta =
        p->d_lse.data ? -((const float *)p->d_lse.data)[token_offset(&p->d_lse, batch, head, query)] : 0;
    for (int lane = 0; lane < LANES; lane++) delta += acc[lane];
    job->deltas[item] = delta;
  }
}

typedef struct {
  float lse[MOST_OWN], delta[MOST_OWN];
} statistics;

/* An infinite lse gives probabilities of zero to a query that sees nothing, or does not exist. */
static void load_statistics(const pass *job, statistics *to, token_range queries) {
  const attention_problem *p = job->p;
  const float *deltas = job->deltas + ((int64_t)queries.batch * p->heads + queries.head) * p->lengths[BY_ROW];
  for (int at = 0, query = queries.first; at < queries.count; at++, query++) {
    const float lse =
        query < p->lengths[BY_ROW]
            ? ((const float *)p->lse.data)[token_offset(&p->lse, queries.batch, queries.head, query)]
            : -INFINITY;
    to->lse[at] = lse == -INFINITY ? INFINITY : lse;
    to->delta[at] = lse == -INFINITY ? 0 : deltas[query];
  }
}

/* From scores to probabilities, and from the probabilities' gradients to the scores'. `token` is the panel's
 * first. */
static void differentiate(const pass *job, panel_row *probs, panel_row *d_scores, const statistics *of,
                          int token) {
  const int count = streamed_tokens(job->p);
  const float scale = job->p->scale;
  const bool by_lane = job->side == BY_ROW;
  for (int row = 0; row < count; row++) {
    FOR_EACH_HALF(half) {
      const vec lse = by_lane ? vec_load(&of->lse[token + half * LANES]) : vec_splat(of->lse[row]);
      const vec delta = by_lane ? vec_load(&of->delta[token + half * LANES]) : vec_splat(of->delta[row]);
      probs[row].half[half] = vec_exp(probs[row].half[half] * scale - lse);
      d_scores[row].half[half] = probs[row].half[half] * (d_scores[row].half[half] - delta);
    }
  }
}

/* Owning queries gives dq. Owning keys gives dk and dv, summed over the heads that share them. */
static void find_gradients(const pass *job, token_range own) {
  const attention_problem *p = job->p;
  const bool of_keys = job->side == BY_COLUMN;
  const int heads = of_keys ? p->group : 1;
  const ptrdiff_t rows = (ptrdiff_t)own.count / PANEL * p->size;
  panel_row inputs[OWN_FLOATS / PANEL], *acc = inputs + 2 * rows, probs[MOST_STREAMED],
                                        d_scores[MOST_STREAMED];
  streamed_tile tiles[2];
  statistics of_queries;
  for (int which = 0; which < 2; which++)
    load_own(inputs + which * rows, attention_operand(p, job->side, which), own);
  memset(acc, 0, sizeof *acc * (size_t)((1 + of_keys) * rows));
  if (!of_keys) load_statistics(job, &of_queries, own);
  for (int head = own.head * heads; head < (own.head + 1) * heads; head++) {
    for (stream others = open_stream(job, own, head); advance(job, &others, tiles);) {
      if (of_keys) load_statistics(job, &of_queries, others.tokens);
      for (int token = 0, start = 0; token < own.count; token += PANEL, start += p->size) {
        score(p, probs, &tiles[0], inputs + start);
        score(p, d_scores, &tiles[1], inputs + rows + start);
        apply_mask(p, probs, job->side, own.first + token, others.tokens);
        differentiate(job, probs, d_scores, &of_queries, token);
        multiply_values(p, acc + start, &tiles[0], d_scores);
        if (of_keys) multiply_values(p, acc + rows + start, &tiles[1], probs);
      }
    }
  }
  for (int which = 0; which <= of_keys; which++) {
    float factors[MOST_OWN];
    for (int token = 0; token < own.count; token++)
      factors[token] = of_keys && key_is_hidden(p, own.batch, own.first + token) ? 0 : which ? 1 : p->scale;
    store_own(!of_keys ? &p->dq : which ? &p->dv : &p->dk, acc + which * rows, own, factors);
  }
}

/* ---- Launching ---- */

static void run_task(const void *argument, int64_t task) {
  const pass *job = argument;
  const attention_problem *p = job->p;
  const int parts = p->layout.block / job->own_count, per_plane = p->layout.lengths[job->side] * parts;
  const int heads = job->side == BY_ROW ? p->heads : p->key_heads;
  const int plane = (int)(task / per_plane), number = (int)(task % per_plane);
  token_range own = {plane / heads, plane % heads, 0, job->own_count};
  const line_work line =
      layout_work(&p->layout, job->side, own.batch, own.head * (p->heads / heads), number / parts);
  own.first = line.index * p->layout.block + number % parts * own.count;
  if (own.first < p->lengths[job->side]) job->run(job, own);
}

static void run_pass(const kernel_job *call, layout_side side, int arrays,
                     void (*run)(const pass *, token_range)) {
  const attention_problem *p = call->problem;
  const int64_t planes = (int64_t)p->batch * (side == BY_ROW ? p->heads : p->key_heads);
  const pass job = {p, call->workspace, side, own_tokens(p, arrays), run};
  const int64_t tasks = planes * p->layout.lengths[side] * (p->layout.block / job.own_count);
  const double least_work = (double)planes * p->lengths[side] * p->layout.block * p->size;
  cpu_deal_items(call->context, tasks, least_work, run_task, &job);
}

static int64_t all_queries(const attention_problem *p) {
  return (int64_t)p->batch * p->heads * p->lengths[BY_ROW];
}

static size_t workspace(const kernel_job *call) {
  const attention_problem *p = call->problem;
  return p->d_o.data ? sizeof(float) * (size_t)all_queries(p) : 0;
}

static const char *refuses(const kernel_job *call) {
  const attention_problem *p = call->problem;
  return own_tokens(p, p->d_o.data ? 4 : 2) < PANEL ? "its vectors are too wide for these sizes" : NULL;
}

static thin_status launch(const kernel_job *call) {
  const attention_problem *p = call->problem;
  if (!p->d_o.data) {
    run_pass(call, BY_ROW, 2, attend);
    return THIN_OK;
  }
  cpu_parallel_for(call->context, all_queries(p), (double)all_queries(p) * p->size, find_deltas,
                   &(pass){p, .deltas = call->workspace});
  if (p->dq.data) run_pass(call, BY_ROW, 3, find_gradients);
  if (p->dk.data) run_pass(call, BY_COLUMN, 4, find_gradients);
  return THIN_OK;
}

const kernel VECTOR_NAME(attention)[] = {
    {VECTOR_LABEL "_attention", VECTOR_TARGET, DTYPES_FLOAT, refuses, .workspace = workspace,
     .launch = launch},
    {0},
};
