/* thin_select_blocks and thin_fill_blocks against fp64. */
#include "attention/format/selection.h"
#include "draws.h"
#include "planned_call.h"

typedef struct {
  int batch, heads, key_heads, queries, keys, size, block;
  thin_dtype dtype;
  bool is_causal, is_padded;
  int64_t diagonal;
} selection_case;

typedef struct {
  selection_case c;
  int rows, columns;
  float scale;
  test_tensor q, k, v, key_mask, query_mask, always, mask;
  double *qs, *ks, *vs;
  thin_attention_options options;
} operands;

static test_tensor make_flags(int rank, const int64_t *shape, int percent) {
  test_tensor flags = make_tensor(THIN_U8, rank, shape, PLAIN);
  for (int64_t at = 0; at < flags.count; at++)
    *byte_at(&flags, at) = random_below(&seed, 100) < percent ? 5 : 0;
  upload(&flags);
  return flags;
}

/* The tokens of a block share a direction, so that blocks differ in score. */
static test_tensor make_tokens(const selection_case *c, int heads, int tokens) {
  test_tensor x = make_tensor(c->dtype, 4, (int64_t[]){c->batch, heads, tokens, c->size}, PLAIN);
  fill_normal(&x, 1);
  for (int64_t at = 0; at < x.count; at++) {
    const int64_t place = at / c->size % tokens % c->block;
    if (place) set(&x, at, 0.5F * get(&x, at) + 1.3F * get(&x, at - place * c->size));
  }
  upload(&x);
  return x;
}

static void make_operands(operands *t, const selection_case *c) {
  *t = (operands){*c, (int)divide_up(c->queries, c->block), (int)divide_up(c->keys, c->block),
                  .scale = 1.1F / sqrtf((float)c->size)};
  add_to_case("%d by %d tokens, size %d, block %d, causal %d, diagonal %d, padded %d", c->queries, c->keys,
              c->size, c->block, c->is_causal, (int)c->diagonal, c->is_padded);
  t->q = make_tokens(c, c->heads, c->queries);
  t->k = make_tokens(c, c->key_heads, c->keys);
  t->v = make_tokens(c, c->key_heads, c->keys);
  t->qs = as_doubles(&t->q);
  t->ks = as_doubles(&t->k);
  t->vs = as_doubles(&t->v);
  t->key_mask = make_flags(2, (int64_t[]){c->batch, c->keys}, c->is_padded ? 75 : 100);
  for (int key = 0; c->is_padded && key < smaller(3 * c->block / 2, c->keys); key++)
    *byte_at(&t->key_mask, key) = 0;
  upload(&t->key_mask);
  t->query_mask = make_flags(2, (int64_t[]){c->batch, c->queries}, c->is_padded ? 75 : 100);
  for (int query = 0; c->is_padded && query < c->queries / 3; query++) *byte_at(&t->query_mask, query) = 0;
  upload(&t->query_mask);
  const int64_t shape[] = {c->batch, c->heads, t->rows, t->columns};
  t->always = make_flags(4, shape, c->is_padded ? 10 : 0);
  t->mask = make_flags(4, shape, 40);
  t->options = (thin_attention_options){sizeof t->options, &t->scale, c->is_padded ? &t->key_mask.view : NULL,
                                        c->is_causal, .diagonal = c->is_causal ? &t->c.diagonal : NULL};
}

static const double *key_row(const operands *t, const double *of, int plane, int key) {
  return of + ((int64_t)plane / (t->c.heads / t->c.key_heads) * t->c.keys + key) * t->c.size;
}

static const double *query_row(const operands *t, int plane, int query) {
  return t->qs + ((int64_t)plane * t->c.queries + query) * t->c.size;
}

static bool sees(const operands *t, int plane, int query, int key) {
  return key < t->c.keys && *byte_at(&t->key_mask, plane / t->c.heads * t->c.keys + key) &&
         (!t->c.is_causal || key <= query + t->c.diagonal);
}

static double score_of(const operands *t, const double *q, int plane, int key) {
  double magnitude;
  return t->scale * exact_dot(q, 1, key_row(t, t->ks, plane, key), 1, t->c.size, &magnitude);
}

static bool flag_at(const operands *t, const test_tensor *mask, int plane, int row, int column) {
  return *byte_at(mask, ((int64_t)plane * t->rows + row) * t->columns + column);
}

typedef enum { EXACT, DROPPED, FILLED } treatment;

typedef struct {
  double o[MAX_HEAD_SIZE], total;
} result;

/* The keys of a filled block all get their mean score, which is the mean key's. */
static result attend(const operands *t, int plane, int query, treatment how) {
  const selection_case *c = &t->c;
  const int row = query / c->block;
  result sum = {0};
  for (int first = 0; first < c->keys; first += c->block) {
    const bool is_kept = how == EXACT || flag_at(t, &t->mask, plane, row, first / c->block);
    const bool is_cut = c->is_causal && smaller(first + c->block, c->keys) - 1 > row * c->block + c->diagonal;
    if (!is_kept && (how == DROPPED || is_cut)) continue;
    double scores[MAX_BLOCK], mean = 0, count = 0;
    for (int at = 0; at < c->block; at++) {
      if (!sees(t, plane, query, first + at)) continue;
      mean += scores[at] = score_of(t, query_row(t, plane, query), plane, first + at);
      count++;
    }
    for (int at = 0; at < c->block; at++) {
      if (!sees(t, plane, query, first + at)) continue;
      const double weight = exp(is_kept ? scores[at] : mean / count),
                   *value = key_row(t, t->vs, plane, first + at);
      for (int column = 0; column < c->size; column++) sum.o[column] += weight * value[column];
      sum.total += weight;
    }
  }
  for (int column = 0; sum.total > 0 && column < c->size; column++) sum.o[column] /= sum.total;
  return sum;
}

/* Each block's share of the attention of a row's mean query, or zero if it has no visible key. */
static void predict_row(const operands *t, int plane, int row, double *shares) {
  const selection_case *c = &t->c;
  const int last = (int)smaller((row + 1) * c->block, c->queries) - 1;
  double mean[MAX_HEAD_SIZE] = {0}, count = 0, total = 0;
  for (int query = row * c->block; query <= last; query++) {
    if (!*byte_at(&t->query_mask, plane / c->heads * c->queries + query)) continue;
    for (int at = 0; at < c->size; at++) mean[at] += query_row(t, plane, query)[at];
    count++;
  }
  for (int at = 0; at < c->size; at++) mean[at] = rounded_to(c->dtype, (float)(mean[at] / fmax(count, 1)));
  memset(shares, 0, sizeof *shares * (size_t)t->columns);
  for (int key = 0; key < c->keys; key++) {
    const double weight = sees(t, plane, last, key) ? exp(score_of(t, mean, plane, key)) : 0;
    shares[key / c->block] += weight;
    total += weight;
  }
  for (int column = 0; total > 0 && column < t->columns; column++) shares[column] /= total;
}

/* Adds the row's kept and visible blocks to `counts`. */
static void check_row(const operands *t, const thin_block_choice *choice, int plane, int row,
                      double counts[2]) {
  const selection_case *c = &t->c;
  const int64_t offset =
      c->is_causal ? larger(-c->queries, smaller(c->diagonal, c->keys)) : c->keys - c->queries;
  const double first_own = floor((double)(row * c->block + offset) / c->block),
               last_own = floor((double)(smaller((row + 1) * c->block, c->queries) - 1 + offset) / c->block);
  double *shares = host_memory(sizeof *shares * (size_t)t->columns), worst_kept = INFINITY, best_dropped = 0,
         dropped = 0;
  int visible = 0, forced = 0, kept = 0;
  predict_row(t, plane, row, shares);
  for (int column = 0; column < t->columns; column++) {
    const bool is_kept = flag_at(t, &t->mask, plane, row, column), is_visible = shares[column] > 0;
    const bool is_forced = is_visible && (!visible || (column >= first_own - 1 && column <= last_own + 1) ||
                                          flag_at(t, &t->always, plane, row, column));
    CHECK(is_forced ? is_kept : is_visible || !is_kept);
    if (is_kept && !is_forced) worst_kept = fmin(worst_kept, shares[column]);
    if (!is_kept) best_dropped = fmax(best_dropped, shares[column]);
    dropped += is_kept ? 0 : shares[column];
    visible += is_visible;
    forced += is_forced;
    kept += is_kept;
  }
  const double slack = 1.03; /* the mean may round the other way */
  CHECK(best_dropped <= slack * worst_kept);
  if (choice->budget == THIN_BY_SHARE)
    CHECK(kept == larger(forced, (int64_t)ceil(choice->amount * visible - 1e-9)));
  if (choice->budget == THIN_BY_MASS)
    CHECK(dropped <= slack * (1 - choice->amount) && slack * (dropped + worst_kept) >= 1 - choice->amount);
  counts[0] += kept;
  counts[1] += visible;
}

static double error_of_probes(const operands *t, int plane, bool is_filled) {
  const selection_case *c = &t->c;
  const int probes = (int)smaller(c->queries, MOST_PROBES);
  int first = c->queries, last = -1;
  for (int query = 0; query < c->queries; query++) {
    if (!*byte_at(&t->query_mask, plane / c->heads * c->queries + query)) continue;
    first = (int)smaller(first, query);
    last = query;
  }
  double error = 0, norm = 0;
  for (int probe = 0, previous = first; last >= 0 && probe < probes; probe++) {
    const int query = query_in_span((query_span){first, last + 1 - first}, probes, plane % c->heads, probe);
    CHECK(query >= previous && query <= last && (last - first >= probes || query <= previous + 1));
    previous = query;
    if (!*byte_at(&t->query_mask, plane / c->heads * c->queries + query)) continue;
    const result exact = attend(t, plane, query, EXACT),
                 got = attend(t, plane, query, is_filled ? FILLED : DROPPED);
    for (int at = 0; at < c->size; at++) {
      error += (got.o[at] - exact.o[at]) * (got.o[at] - exact.o[at]);
      norm += exact.o[at] * exact.o[at];
    }
  }
  return norm > 0 ? sqrt(error / norm) : NAN;
}

static bool check_selection(const selection_case *c, thin_budget budget, double amount, bool is_filled,
                            const char *kernel) {
  operands t;
  make_operands(&t, c);
  add_to_case("budget %d of %g, filled %d", budget, amount, is_filled);
  test_tensor kept = make_matrix(THIN_F32, c->batch, c->heads, PLAIN),
              error = make_matrix(THIN_F32, c->batch, c->heads, PLAIN);
  const bool estimates = budget != THIN_BY_MASS;
  const thin_block_choice choice = {sizeof choice,
                                    c->block,
                                    budget,
                                    is_filled,
                                    amount,
                                    c->is_padded ? &t.always.view : NULL,
                                    c->is_padded ? &t.query_mask.view : NULL,
                                    &kept.view,
                                    estimates ? &error.view : NULL};
  if (!was_accepted(kernel, PLAN_AND_RUN(kernel, thin_select_blocks, context, &t.q.view, &t.k.view,
                                         estimates ? &t.v.view : NULL, &choice, &t.mask.view, &t.options)))
    return false;
  download(&t.mask);
  download(&kept);
  download(&error);
  for (int plane = 0; plane < c->batch * c->heads; plane++) {
    double counts[2] = {0, 0};
    for (int row = 0; row < t.rows; row++) check_row(&t, &choice, plane, row, counts);
    CHECK(fabs(get(&kept, plane) - (counts[1] > 0 ? counts[0] / counts[1] : 1)) < 1e-6);
    if (!estimates) continue;
    const double expected = counts[0] == counts[1] ? 0 : error_of_probes(&t, plane, is_filled),
                 got = get(&error, plane);
    if (!is_same(got, expected) && !(fabs(got - expected) <= 0.02 * expected + 2e-3)) /* partials are bf16 */
      FAIL_TEST("the error of plane %d is %g; expected %g", plane, got, expected);
    if (budget == THIN_BY_ERROR) CHECK(got <= amount);
  }
  return true;
}

static bool check_fill(const selection_case *c, const char *kernel) {
  operands t;
  make_operands(&t, c);
  test_tensor o = make_tensor(c->dtype, 4, t.q.view.shape, PLAIN),
              lse = make_tensor(THIN_F32, 3, t.q.view.shape, PLAIN);
  for (int64_t at = 0; at < lse.count; at++) {
    const result before = attend(&t, (int)(at / c->queries), (int)(at % c->queries), DROPPED);
    for (int column = 0; column < c->size; column++) set(&o, at * c->size + column, (float)before.o[column]);
    set(&lse, at, (float)log(before.total));
  }
  upload(&o);
  upload(&lse);
  if (!was_accepted(kernel, PLAN_AND_RUN(kernel, thin_fill_blocks, context, &t.mask.view, c->block, &t.q.view,
                                         &t.k.view, &t.v.view, &o.view, &lse.view, &t.options)))
    return false;
  download(&o);
  download(&lse);
  /* Rounding a mean key moves its score by a few units, and values reach about 5. */
  const double tolerance = 8 * unit_in_last_place(1, c->dtype) + 2e-5;
  for (int64_t at = 0; at < lse.count; at++) {
    const result exact = attend(&t, (int)(at / c->queries), (int)(at % c->queries), FILLED);
    CHECK(get(&lse, at) == log(exact.total) || fabs(get(&lse, at) - log(exact.total)) <= tolerance);
    for (int column = 0; column < c->size; column++)
      CHECK(fabs(get(&o, at * c->size + column) - exact.o[column]) <= 2 * tolerance);
  }
  return true;
}

/* Between them: each head size's kernel, more keys than one span, more queries than probes, more block rows
 * than one tile of samples, and more block columns than one step of the fill. */
static const selection_case cases[] = {
    {1, 1, 1, 70, 1100, 128, 128, .is_causal = true, .diagonal = 1030},
    {1, 1, 1, 20, 300, 200, 32, .is_padded = true},
    {1, 1, 1, 1050, 100, 8, .block = 16},
    {2, 2, 1, 17, 1100, 8, 16, .is_padded = true},
    {1, 1, 1, 330, 330, 40, 64, .is_causal = true},
};

static int check_cases(const char *kernel, bool of_fill) {
  int count = 0;
  for (int at = 0; at < (int)COUNT_OF(cases); at++) {
    selection_case c = cases[at];
    c.dtype = tested_dtype(at % tested_dtypes());
    count += of_fill ? check_fill(&c, kernel)
                     : check_selection(&c, at % 2 ? THIN_BY_ERROR : THIN_BY_SHARE, 0.2, at < 4, kernel);
    free_test_memory();
  }
  return count;
}

static int check_selections(const char *kernel) { return check_cases(kernel, false); }
static int check_fills(const char *kernel) { return check_cases(kernel, true); }

TEST(attention_select_kernels_at_their_seams, ANYWHERE) {
  for_each_kernel("attention_select", check_selections);
}
TEST(attention_fill_kernels_at_their_seams, ANYWHERE) { for_each_kernel("attention_fill", check_fills); }

static selection_case draw_case(void) {
  selection_case c = {.batch = (int)draw_between(1, 2),
                      .key_heads = (int)draw_between(1, 2),
                      .block = one_in(3) ? (int)draw_block_pattern() : 16,
                      .size = 8 * (int)draw_size(1, on_real_gpu() ? 32 : 3),
                      .dtype = draw_tested_dtype()};
  c.heads = c.key_heads * (int)draw_between(1, 2);
  c.queries = (int)draw_size(1, on_real_gpu() ? 300 : 50);
  c.keys = (int)draw_size(one_in(4) ? 1 : 5 * c.block, 9 * c.block);
  c.is_causal = one_in(2);
  c.is_padded = one_in(2);
  c.diagonal = one_in(2) ? c.keys - c.queries : draw_between(-c.queries - 2, c.keys + 2);
  return c;
}

PROPERTY_TEST(attention_select_property, 4) {
  const selection_case c = draw_case();
  const thin_budget budget = (thin_budget)draw_between(THIN_BY_MASS, THIN_BY_ERROR);
  const double amount = (double)draw_between(0, 10) / (budget == THIN_BY_ERROR ? 30 : 10);
  check_selection(&c, budget, amount, one_in(2), NULL);
}

PROPERTY_TEST(attention_fill_property, 4) {
  const selection_case c = draw_case();
  check_fill(&c, NULL);
}

TEST(attention_select_refuses_bad_arguments, ANYWHERE) {
  operands t;
  make_operands(&t, &(selection_case){1, 2, 1, 40, 40, 8, 16, .dtype = THIN_F16});
  t.mask = make_tensor(THIN_U8, 4, t.mask.view.shape, PLAIN);
  const thin_block_choice good = {sizeof good, 16, THIN_BY_ERROR, .amount = 0.1};
  thin_block_choice choice = good;
#define SELECT(v) \
  PLAN_AND_RUN(NULL, thin_select_blocks, context, &t.q.view, &t.k.view, v, &choice, &t.mask.view, NULL)
  CHECK_REFUSED(SELECT(NULL), THIN_INVALID, "v is null");
  choice.amount = NAN;
  CHECK_REFUSED(SELECT(&t.v.view), THIN_INVALID, "the error is nan");
  choice = good;
  choice.budget = 0;
  CHECK_REFUSED(SELECT(&t.v.view), THIN_INVALID, "no thin_budget");
  choice = good;
  choice.block = 0;
  CHECK_REFUSED(SELECT(&t.v.view), THIN_INVALID, "the block size is 0");
  choice.block = 32;
  CHECK_REFUSED(SELECT(&t.v.view), THIN_INVALID, "expected [1, 2, 2, 2]");
  choice = good;
  choice.always = &t.mask.view;
  CHECK_REFUSED(SELECT(&t.v.view), THIN_INVALID, "always");
  check_untouched(&t.mask);
}
