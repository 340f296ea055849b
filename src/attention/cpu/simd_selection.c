/* Choosing attention's blocks on the CPU, and filling in for the dropped ones. */
#include <float.h>

#include "attention/cpu/tiles.h"
#include "attention/selection.h"
#include "cpu/cpu.h"

/* ---- The steps, with a team of one ---- */

#define STEP static inline
enum { TEAM = 1 };
typedef float *scratch;
STEP int team_lane(void) { return 0; }
STEP float team_sum(float value) { return value; }
STEP float team_max(float value) { return value; }
STEP float team_read(float value, int lane) { return (void)lane, value; }
STEP void team_sync(void) {}
STEP float get(const float *from, int at) { return from[at]; }
STEP void put(scratch to, int at, float value) { to[at] = value; }

#include "attention/format/selection_steps.h"

static void run_items(int64_t begin, int64_t end, void *problem) {
  float own[SCRATCH_FLOATS];
  for (int64_t item = begin; item < end; item++) run_selection_step(problem, item, own);
}

static thin_status run_step(const kernel_job *job, const selection_problem *s) {
  const int64_t items = count_items(s);
  cpu_parallel_for(job->context, items, (double)items * block_columns(s) * SLICE, run_items, (void *)s);
  return THIN_OK;
}

/* ---- Means ---- */

static void pool_blocks(int64_t begin, int64_t end, void *argument) {
  const pooling *job = argument;
  const thin_tensor *from = &job->from, *to = &job->to;
  const int blocks = (int)to->shape[2], size = (int)to->shape[3];
  for (int64_t item = begin; item < end; item++) {
    const int plane = (int)(item / blocks), index = (int)(item % blocks);
    const int batch = plane / (int)to->shape[1], head = plane % (int)to->shape[1];
    vec sums[MAX_HEAD_SIZE / LANES] = {0};
    float count = 0;
    for (int token = index * job->block; token < smaller((index + 1) * job->block, from->shape[2]); token++) {
      if (!is_real_token(&job->mask, batch, token)) continue;
      const int64_t start = token_offset(from, batch, head, token), stride = from->strides[3];
      for (int at = 0; at < size; at += LANES)
        sums[at / LANES] += vec_load_strided(from->data, from->dtype, start + at * stride, stride, size - at);
      count++;
    }
    for (int at = 0; at < size; at += LANES)
      vec_store_strided(to->data, to->dtype, item * size + at, 1, size - at,
                        sums[at / LANES] / fmaxf(count, 1));
    if (job->log_counts && head == 0) log_counts_of(job->log_counts, blocks, batch)[index] = log2f(count);
  }
}

static thin_status pool(const kernel_job *job, const pooling *what) {
  const int64_t *shape = what->to.shape, items = shape[0] * shape[1] * shape[2];
  cpu_parallel_for(job->context, items, (double)items * what->block * (double)shape[3], pool_blocks,
                   (void *)what);
  return THIN_OK;
}

/* ---- Samples and the fill. A task has one panel of queries. ---- */

typedef struct {
  panel_row q[MAX_HEAD_SIZE], acc[MAX_HEAD_SIZE], scores[MOST_STREAMED], top, total;
  streamed_tile tile;
} panel_state;

static float *lanes_of(panel_row *row) { return (float *)row; }

static void score_keys(const attention_problem *p, panel_state *t, const thin_tensor *keys,
                       token_range range) {
  load_streamed(p, &t->tile, keys, range);
  score(p, t->scores, &t->tile, t->q);
}

static void add_values(const attention_problem *p, panel_state *t, const thin_tensor *values,
                       token_range range) {
  load_streamed(p, &t->tile, values, range);
  multiply_values(p, t->acc, &t->tile, t->scores);
}

typedef struct {
  const selection_problem *s;
  bool of_probes;
} sampling;

/* Attends to one block alone, and gives the sum of each query's visible scores. */
static panel_row attend_block(const sampling *job, panel_state *t, token_range keys,
                              const panel_row *last_keys) {
  const attention_problem *p = &job->s->attention;
  panel_row sum = t->total = (panel_row){0};
  t->top = (panel_row){{vec_splat(-FLT_MAX), vec_splat(-FLT_MAX)}};
  memset(t->acc, 0, sizeof *t->acc * (size_t)p->size);
  for (const int end = keys.first + p->layout.block; keys.first < end; keys.first += keys.count) {
    score_keys(p, t, &p->k, keys);
    for (int row = 0; row < keys.count; row++) {
      const float key = key_is_hidden(p, keys.batch, keys.first + row) ? INFINITY : (float)(keys.first + row);
      FOR_EACH_HALF(half) {
        const ivec is_seen = last_keys->half[half] >= key;
        sum.half[half] += vec_select(is_seen, t->scores[row].half[half], vec_splat(0));
        t->scores[row].half[half] = vec_select(is_seen, t->scores[row].half[half], vec_splat(-INFINITY));
      }
    }
    update_softmax(p, t->scores, &t->top, &t->total, t->acc);
    if (job->of_probes) add_values(p, t, &p->v, keys);
  }
  return sum;
}

static void attend_panel(const void *argument, int64_t task) {
  const sampling *job = argument;
  const selection_problem *s = job->s;
  const attention_problem *p = &s->attention;
  const int64_t panels = divide_up(count_samples(s, job->of_probes), PANEL);
  const int plane = (int)(task / panels), first = (int)(task % panels) * PANEL;
  const plane_place place = place_of(s, plane);
  const thin_tensor *from = job->of_probes ? &p->q : &s->mean_q;
  panel_state t;
  panel_row last_keys; /* fp32 holds them exactly */
  for (int lane = 0; lane < PANEL; lane++) {
    const sample query = find_sample(s, job->of_probes, plane, first + lane);
    lanes_of(&last_keys)[lane] = (float)query.last_key;
    for (int at = 0; at < p->size; at++)
      lanes_of(&t.q[at])[lane] = load_float(from->data, from->dtype, query.start + at * from->strides[3]);
  }
  token_range keys = {place.batch, place.head / p->group, 0, streamed_tokens(p)};
  for (int column = 0; (float)keys.first <= lanes_of(&last_keys)[PANEL - 1]; column++) {
    panel_row sum = attend_block(job, &t, keys, &last_keys);
    const float log_count =
        s->is_filled ? log_counts_of(s->log_counts, block_columns(s), place.batch)[column] : 0;
    float factors[PANEL];
    for (int lane = 0; lane < PANEL; lane++) {
      const float total = lanes_of(&t.total)[lane], top = lanes_of(&t.top)[lane];
      factors[lane] = total == 0 ? 0 : 1 / total;
      record_sample(s, job->of_probes, plane, first + lane, column,
                    total == 0 ? -INFINITY : top * LOG2_E + log2f(total),
                    lanes_of(&sum)[lane] * p->scale_log2 * exp2f(-log_count) + log_count);
    }
    if (job->of_probes) store_own(&s->partials, t.acc, (token_range){plane, column, first, PANEL}, factors);
    keys.first += p->layout.block;
  }
}

static thin_status attend_samples(const kernel_job *job, const selection_problem *s, bool of_probes) {
  const int64_t tasks = s->planes * divide_up(count_samples(s, of_probes), PANEL);
  const double work = (double)tasks * PANEL * s->attention.lengths[BY_COLUMN] * s->attention.size;
  cpu_deal_items(job->context, tasks, work, attend_panel, &(sampling){s, of_probes});
  return THIN_OK;
}

/* Carries on a panel's softmax, from its result so far, over the stand-ins. */
static void fill_panel(const void *argument, int64_t task) {
  const selection_problem *s = argument;
  const attention_problem *p = &s->attention;
  const int64_t panels = divide_up(p->lengths[BY_ROW], PANEL);
  const plane_place place = place_of(s, (int)(task / panels));
  const token_range own = {place.batch, place.head, (int)(task % panels) * PANEL, PANEL};
  const int row = own.first / p->layout.block, whole = whole_columns(s, row);
  const int real = (int)smaller(PANEL, p->lengths[BY_ROW] - own.first);
  int first = 0;
  while (first < whole && *mask_at(&s->mask, place, row, first)) first++;
  if (first == whole) return;

  panel_state t;
  float *lse = (float *)p->lse.data + token_offset(&p->lse, own.batch, own.head, own.first), factors[PANEL];
  load_own(t.q, &p->q, own);
  load_own(t.acc, &p->o, own);
  for (int lane = 0; lane < PANEL; lane++) {
    const float given = lane < real ? lse[lane * p->lse.strides[2]] : -INFINITY;
    lanes_of(&t.top)[lane] = given == -INFINITY ? -FLT_MAX : given;
    lanes_of(&t.total)[lane] = given != -INFINITY;
  }
  const float *log_counts = log_counts_of(s->log_counts, block_columns(s), place.batch);
  token_range means = {place.batch, place.head / p->group, first, streamed_tokens(p)};
  for (; means.first < whole; means.first += means.count) {
    score_keys(p, &t, &s->mean_k, means);
    for (int at = 0, column = means.first; at < means.count; at++, column++) {
      const bool is_dropped = column < whole && !*mask_at(&s->mask, place, row, column);
      FOR_EACH_HALF(half) {
        vec *scores = &t.scores[at].half[half];
        *scores = is_dropped ? *scores + log_counts[column] / p->scale_log2 : vec_splat(-INFINITY);
      }
    }
    update_softmax(p, t.scores, &t.top, &t.total, t.acc);
    add_values(p, &t, &s->mean_v, means);
  }
  for (int lane = 0; lane < real; lane++) {
    const float total = lanes_of(&t.total)[lane];
    factors[lane] = total == 0 ? 0 : 1 / total;
    lse[lane * p->lse.strides[2]] = lanes_of(&t.top)[lane] + logf(total);
  }
  store_own(&p->o, t.acc, own, factors);
}

static thin_status fill(const kernel_job *job, const selection_problem *s) {
  const attention_problem *p = &s->attention;
  const int64_t tasks = (int64_t)p->batch * p->heads * divide_up(p->lengths[BY_ROW], PANEL);
  cpu_deal_items(job->context, tasks, (double)tasks * PANEL * block_columns(s) * p->size, fill_panel, s);
  return THIN_OK;
}

static const char *refuses(const kernel_job *job) {
  const selection_problem *s = job->problem;
  return s->attention.layout.block < PANEL ? "its vectors are too wide for these blocks" : NULL;
}

static const selection_kernels kernels = {pool, attend_samples, run_step, .fill = fill};

const kernel VECTOR_NAME(selection)[] = {
    {VECTOR_LABEL "_selection", VECTOR_TARGET, DTYPES_FLOAT, refuses, .workspace = selection_workspace,
     .launch = launch_selection, .config = &kernels},
    {0},
};
