/* thin_prune by score, and thin_sparsegpt_sweep, against sorting and fp64. */
#include <math.h>
#include <stdlib.h>

#include "tensors.h"

#define OPTIONS(...) ((thin_prune_options){.size = sizeof(thin_prune_options), __VA_ARGS__})
#define SWEEP(...) ((thin_sweep_options){.size = sizeof(thin_sweep_options), __VA_ARGS__})

typedef struct {
  double score;
  int64_t index;
} candidate;

static int best_first(const void *first, const void *second) {
  const candidate *a = first, *b = second;
  if (isnan(a->score) != isnan(b->score)) return isnan(a->score) ? -1 : 1;
  if (a->score > b->score || a->score < b->score) return a->score > b->score ? -1 : 1;
  return a->index < b->index ? -1 : 1;
}

static void keep_best(const double *scores, int64_t count, int64_t kept, bool *is_kept) {
  candidate *order = malloc((size_t)count * sizeof *order);
  CHECK(order);
  for (int64_t at = 0; at < count; at++) order[at] = (candidate){scores[at], at};
  qsort(order, (size_t)count, sizeof *order, best_first);
  for (int64_t at = 0; at < count; at++) is_kept[order[at].index] = at < kept;
  free(order);
}

static bool *expected_mask(const double *scores, int64_t rows, int64_t columns, thin_prune_options options) {
  bool *is_kept = host_memory((size_t)(rows * columns));
  if (options.pattern == THIN_2_4) options.kept = 2, options.group = 4;
  int64_t length = options.group || options.is_per_row ? columns : rows * columns;
  int64_t step = options.group ? options.group : length;
  int64_t kept = options.group ? options.kept : length - llround(options.sparsity * (double)length);
  for (int64_t start = 0; start < rows * columns; start += length) {
    for (int64_t at = 0; at < length; at += step)
      keep_best(scores + start + at, smaller(step, length - at), kept, is_kept + start + at);
  }
  return is_kept;
}

typedef struct {
  int64_t rows, columns;
  thin_prune_options options;
  bool has_scales;
} mask_case;

/* Few distinct values make many ties, and keep their products with the scales exact. */
static void fill_with_ties(const test_tensor *tensor) {
  fill_normal(tensor, 3);
  for (int64_t at = 0; at < tensor->count; at++) set(tensor, at, roundf(get(tensor, at) * 4) / 4);
  upload(tensor);
}

static void check_mask(const mask_case *c, thin_dtype dtype, arrangement layout, const char *name) {
  test_tensor weight = make_matrix(dtype, c->rows, c->columns, layout);
  test_tensor scales = make_vector(THIN_F32, c->columns, layout), workspace;
  fill_with_ties(&scales);
  fill_with_ties(&weight);
  set(&weight, weight.count / 2, NAN);
  set(&weight, weight.count / 3, -INFINITY);
  upload(&weight);
  double *before = as_doubles(&weight), *scores = as_doubles(&weight);
  for (int64_t at = 0; at < weight.count; at++)
    scores[at] = fabs(before[at] * (c->has_scales ? get(&scales, at % c->columns) : 1));
  const bool *is_kept = expected_mask(scores, c->rows, c->columns, c->options);

  test_tensor pruned = layout % 2 ? weight : make_matrix(dtype, c->rows, c->columns, ODD);
  thin_prune_options options = c->options;
  options.column_scales = c->has_scales ? &scales.view : NULL;
  thin_plan plan = {.size = sizeof plan};
  thin_call call = {.size = sizeof call, .kernel = name, .plan = &plan};
  CHECK_OK(thin_prune(context, &weight.view, &pruned.view, &options, &call));
  call = call_for_plan(&plan, &workspace);
  CHECK_OK(thin_prune(context, &weight.view, &pruned.view, &options, &call));
  download(&workspace);
  download(&pruned);
  for (int64_t at = 0; at < weight.count; at++) {
    double got = get(&pruned, at), expected = is_kept[at] ? before[at] : 0;
    if (got != expected && !(isnan(got) && isnan(expected)))
      FAIL_TEST("element %d is %g, and should be %g", (int)at, got, expected);
  }
  free_test_memory();
}

static int check_masks(const char *name) {
  const mask_case cases[] = {
      {9, 30, OPTIONS(.pattern = THIN_2_4), true},
      {5, 67, OPTIONS(.pattern = THIN_N_M, .kept = 4, .group = 8), false},
      {3, 31, OPTIONS(.pattern = THIN_N_M, .kept = 1, .group = 3), true},
      {2, 150, OPTIONS(.pattern = THIN_N_M, .kept = 17, .group = 64), true},
      {3, 301, OPTIONS(.pattern = THIN_UNSTRUCTURED, .sparsity = 0.5, .is_per_row = 1), true},
      {1, 9001, OPTIONS(.pattern = THIN_UNSTRUCTURED, .sparsity = 0.3, .is_per_row = 1), false},
      {70, 250, OPTIONS(.pattern = THIN_UNSTRUCTURED, .sparsity = 0.73), true},
      {4, 5, OPTIONS(.pattern = THIN_UNSTRUCTURED, .sparsity = 0), false},
      {4, 5, OPTIONS(.pattern = THIN_UNSTRUCTURED, .sparsity = 1), false},
      {1, 1, OPTIONS(.pattern = THIN_UNSTRUCTURED, .sparsity = 0.4), true},
  };
  const thin_dtype dtypes[] = {THIN_F32, THIN_F16, THIN_BF16};
  for (int at = 0; at < (int)COUNT_OF(cases); at++) {
    for (int turn = at; turn < at + (on_simulator() ? 1 : ARRANGEMENTS); turn++) {
      describe_case("%s, case %d, turn %d", name, at, turn);
      check_mask(&cases[at], dtypes[turn % 3], (arrangement)(turn % ARRANGEMENTS), name);
    }
  }
  return (int)COUNT_OF(cases);
}

TEST(prune_masks_match_sorting, ANYWHERE) { for_each_kernel("prune_by_score", check_masks); }

typedef struct {
  int64_t rows, columns;
  thin_sweep_options options;
  float scale; /* of the first row, or zero for none */
} sweep_case;

/* How far a value that is rounded to the type may move, and whether `value` is one of the type's. */
static double half_step(thin_dtype dtype, double value, bool *is_exact) {
  int exponent, bits = dtype == THIN_F16 ? 11 : dtype == THIN_BF16 ? 8 : 4;
  frexp(value, &exponent);
  double step = fmax(ldexp(1, exponent - bits), dtype == THIN_F16 ? 0x1p-24 : 0x1p-133);
  if (dtype == THIN_F8_E4M3) step = fmax(step, 0x1p-9);
  if (dtype == THIN_I8) step = 1;
  *is_exact = fabs(value / step - round(value / step)) < 1e-3;
  return step / 2;
}

static void check_kept_value(const sweep_case *c, double scale, double wanted, double got, double slack) {
  bool is_exact = true;
  double largest = scale * (c->options.dtype == THIN_I8 ? 127 : c->options.dtype == THIN_F8_E4M3 ? 448 : 1e4);
  CHECK(fabs(got) <= largest + slack);
  wanted = fmax(-largest, fmin(wanted, largest));
  double allowed = c->options.dtype ? scale * half_step(c->options.dtype, got / scale, &is_exact) : 0;
  if (!is_exact || !(fabs(got - wanted) <= allowed + slack)) FAIL_TEST("%g became %g", wanted, got);
}

/* Follows the kernel's own results along a row, so that each step is judged alone. */
static void check_swept_row(const sweep_case *c, double *wanted, const double *factor, const double *got,
                            const double *errors, bool *is_kept, double scale) {
  int64_t columns = c->columns, group = c->options.pattern == THIN_2_4 ? 4 : c->options.group;
  double slack = 1e-5, scores[64];
  for (int64_t column = 0; column < columns; column++) {
    if (group && column % group == 0) {
      int64_t length = smaller(group, columns - column);
      for (int64_t at = 0; at < length; at++)
        scores[at] = fabs(wanted[column + at]) / factor[(column + at) * (columns + 1)];
      keep_best(scores, length, c->options.kept ? c->options.kept : 2, is_kept + column);
    }
    if (is_kept[column]) check_kept_value(c, scale, wanted[column], got[column], slack);
    CHECK(is_kept[column] || got[column] == 0);
    CHECK(fabs(errors[column] * factor[column * (columns + 1)] - (wanted[column] - got[column])) <= slack);
    for (int64_t later = column + 1; later < columns; later++)
      wanted[later] -= errors[column] * factor[column * columns + later];
  }
}

static void check_sweep(const sweep_case *c, arrangement layout, const char *name) {
  int64_t rows = c->rows, columns = c->columns;
  test_tensor weight = make_matrix(THIN_F32, rows, columns, layout), workspace;
  test_tensor errors = make_matrix(THIN_F32, rows, columns, (layout + 1) % ARRANGEMENTS);
  test_tensor factor = make_matrix(THIN_F32, columns, columns, layout),
              scale = make_vector(THIN_F32, rows, layout);
  fill_normal(&weight, 1);
  fill_normal(&factor, 0.1F);
  for (int64_t at = 0; at < factor.count; at++) {
    if (at / columns >= at % columns)
      set(&factor, at, at / columns > at % columns ? NAN : 0.7F + 5 * fabsf(get(&factor, at)));
  }
  for (int64_t row = 0; row < rows; row++) set(&scale, row, c->scale ? c->scale * (1 + (float)row / 8) : 1);
  upload(&factor);
  upload(&scale);
  double *wanted = as_doubles(&weight), *scores = as_doubles(&weight), *upper = as_doubles(&factor);
  for (int64_t at = 0; at < weight.count; at++)
    scores[at] = fabs(wanted[at]) / upper[at % columns * (columns + 1)];
  bool *is_kept = expected_mask(scores, rows, columns, OPTIONS(.sparsity = c->options.sparsity));

  thin_sweep_options options = c->options;
  options.scale = c->scale ? &scale.view : NULL;
  thin_plan plan = {.size = sizeof plan};
  thin_call call = {.size = sizeof call, .kernel = name, .plan = &plan};
  CHECK_OK(thin_sparsegpt_sweep(context, &weight.view, &factor.view, &errors.view, &options, &call));
  call = call_for_plan(&plan, &workspace);
  CHECK_OK(thin_sparsegpt_sweep(context, &weight.view, &factor.view, &errors.view, &options, &call));
  download(&workspace);
  download(&weight);
  download(&errors);
  const double *got = as_doubles(&weight), *lost = as_doubles(&errors);
  for (int64_t row = 0, at = 0; row < rows; row++, at += columns)
    check_swept_row(c, wanted + at, upper, got + at, lost + at, is_kept + at, get(&scale, row));
  free_test_memory();
}

static int check_sweeps(const char *name) {
  const sweep_case cases[] = {
      {7, 128, SWEEP(.pattern = THIN_2_4), 0},
      {5, 30, SWEEP(.pattern = THIN_2_4, .dtype = THIN_BF16), 0},
      {3, 126, SWEEP(.pattern = THIN_N_M, .kept = 2, .group = 7, .dtype = THIN_F16), 0},
      {2, 97, SWEEP(.pattern = THIN_N_M, .kept = 30, .group = 64), 0},
      {1, 1, SWEEP(.pattern = THIN_N_M, .kept = 1, .group = 1, .dtype = THIN_BF16), 0.3F},
      {5, 128, SWEEP(.pattern = THIN_2_4, .dtype = THIN_F8_E4M3), 0.004F},
      {2, 40, SWEEP(.pattern = THIN_2_4, .dtype = THIN_F8_E4M3), 100},
      {5, 64, SWEEP(.pattern = THIN_2_4, .dtype = THIN_I8), 0.012F},
      {9, 100, SWEEP(.pattern = THIN_UNSTRUCTURED, .sparsity = 0.6), 0},
  };
  for (int at = 0; at < (int)COUNT_OF(cases); at++) {
    for (int turn = at; turn < at + (on_simulator() ? 1 : ARRANGEMENTS); turn++) {
      describe_case("%s, case %d, turn %d", name, at, turn);
      check_sweep(&cases[at], (arrangement)(turn % ARRANGEMENTS), name);
    }
  }
  return (int)COUNT_OF(cases);
}

TEST(prune_sweeps_match_fp64, ANYWHERE) { for_each_kernel("sparsegpt_sweep", check_sweeps); }

TEST(prune_refuses_bad_options, ANYWHERE) {
  test_tensor weight = make_matrix(THIN_F32, 4, 8, PLAIN), out = make_matrix(THIN_F32, 4, 8, PLAIN);
  test_tensor scales = make_vector(THIN_F32, 7, PLAIN);
  const struct {
    thin_prune_options options;
    const char *words;
  } cases[] = {
      {OPTIONS(.pattern = THIN_N_M), "is 0:0"},
      {OPTIONS(.pattern = THIN_N_M, .kept = 5, .group = 4), "is 5:4"},
      {OPTIONS(.pattern = THIN_N_M, .kept = 1, .group = 65), "<= 64"},
      {OPTIONS(.pattern = THIN_N_M, .kept = 1, .group = 2, .sparsity = 0.5), "neither sparsity"},
      {OPTIONS(.kept = 1, .group = 4), "only for THIN_N_M"},
      {OPTIONS(.pattern = THIN_UNSTRUCTURED, .sparsity = NAN), "0 to 1"},
      {OPTIONS(.pattern = THIN_UNSTRUCTURED, .sparsity = 0.5), "needs a workspace"},
      {OPTIONS(.pattern = THIN_BLOCK16, .column_scales = &scales.view), "pattern is 16"},
      {OPTIONS(.column_scales = &scales.view), "column_scales"},
  };
  for (size_t at = 0; at < COUNT_OF(cases); at++)
    CHECK_REFUSED(thin_prune(context, &weight.view, &out.view, &cases[at].options, NULL), THIN_INVALID,
                  cases[at].words);
  check_untouched(&out);

  thin_tensor huge = thin_matrix(weight.view.data, THIN_F16, 1 << 16, 1 << 16);
  CHECK_REFUSED(thin_prune(context, &huge, &huge, &OPTIONS(.pattern = THIN_UNSTRUCTURED), NULL),
                THIN_UNSUPPORTED, "2^32");
  thin_packed packed = {.size = sizeof packed, .pattern = THIN_N_M};
  test_tensor half = make_matrix(THIN_F16, 4, 8, PLAIN);
  CHECK_REFUSED(thin_pack(context, &half.view, &packed, NULL), THIN_INVALID, "pattern");
}

TEST(prune_sweep_refuses_bad_operands, ANYWHERE) {
  test_tensor weight = make_matrix(THIN_F32, 4, 8, PLAIN), errors = make_matrix(THIN_F32, 4, 8, PLAIN);
  test_tensor factor = make_matrix(THIN_F32, 8, 8, PLAIN), wide = make_matrix(THIN_F32, 4, 129, PLAIN);
  test_tensor scale = make_vector(THIN_F32, 4, PLAIN);
  const thin_tensor *w = &weight.view, *u = &factor.view, *e = &errors.view;
  CHECK_REFUSED(thin_sparsegpt_sweep(context, &wide.view, u, e, NULL, NULL), THIN_INVALID, "up to 128");
  CHECK_REFUSED(thin_sparsegpt_sweep(context, w, e, e, NULL, NULL), THIN_INVALID, "factor");
  CHECK_REFUSED(thin_sparsegpt_sweep(context, w, u, w, NULL, NULL), THIN_INVALID, "errors overlaps weight");
  CHECK_REFUSED(thin_sparsegpt_sweep(context, w, u, e, &SWEEP(.dtype = THIN_I32), NULL), THIN_INVALID,
                "dtype");
  CHECK_REFUSED(thin_sparsegpt_sweep(context, w, u, e, &SWEEP(.scale = &scale.view), NULL), THIN_INVALID,
                "needs a type");
  check_untouched(&weight);
  check_untouched(&errors);
  weight.view.shape[0] = errors.view.shape[0] = 0;
  CHECK_OK(thin_sparsegpt_sweep(context, w, u, e, NULL, NULL));
}
