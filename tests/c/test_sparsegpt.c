/* thin_sparsegpt_sweep, against sorting and fp64. */
#include "draws.h"
#include "planned_call.h"
#include "ranking.h"

#define SWEEP(...) ((thin_sweep_options){.size = sizeof(thin_sweep_options), __VA_ARGS__})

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
  if (dtype == THIN_I8 || dtype == THIN_I4) step = 1;
  *is_exact = fabs(value / step - round(value / step)) < 1e-3;
  return step / 2;
}

static void check_kept_value(const sweep_case *c, double scale, double wanted, double got, double slack) {
  bool is_exact = true;
  double largest = scale * (c->options.dtype == THIN_I8 ? 127 : c->options.dtype == THIN_F8_E4M3 ? 448 : 1e4);
  if (c->options.dtype == THIN_I4) largest = scale * (wanted < 0 ? 8 : 7);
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
  test_tensor weight = make_matrix(THIN_F32, rows, columns, layout);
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
  bool *is_kept = host_memory((size_t)weight.count);
  drop_share(scores, weight.count, c->options.sparsity, is_kept);

  thin_sweep_options options = c->options;
  options.scale = c->scale ? &scale.view : NULL;
  CHECK_OK(
      PLAN_AND_RUN(name, thin_sparsegpt_sweep, context, &weight.view, &factor.view, &errors.view, &options));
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
      {5, 64, SWEEP(.pattern = THIN_2_4, .dtype = THIN_I4), 0.12F},
      {9, 100, SWEEP(.pattern = THIN_UNSTRUCTURED, .sparsity = 0.6), 0},
  };
  for (int at = 0; at < (int)COUNT_OF(cases); at++) {
    for (int turn = at; turn < at + (on_simulator() ? 1 : ARRANGEMENTS); turn++) {
      describe_case("case %d, turn %d", at, turn);
      check_sweep(&cases[at], (arrangement)(turn % ARRANGEMENTS), name);
    }
  }
  return (int)COUNT_OF(cases);
}

TEST(prune_sweeps_match_fp64, ANYWHERE) { for_each_kernel("sparsegpt_sweep", check_sweeps); }

PROPERTY_TEST(prune_sweep_property, 8) {
  static const thin_dtype dtypes[] = {0, THIN_F16, THIN_BF16, THIN_I8, THIN_F8_E4M3};
  sweep_case c = {draw_size(0, 20), draw_size(0, THIN_MAX_SWEEP_COLUMNS),
                  SWEEP(.pattern = (thin_pattern)draw_between(THIN_2_4, THIN_UNSTRUCTURED),
                        .dtype = dtypes[random_below(&seed, COUNT_OF(dtypes))]),
                  0};
  if (c.options.pattern == THIN_N_M) {
    c.options.group = (int32_t)draw_size(1, 64);
    c.options.kept = (int32_t)draw_between(1, c.options.group);
  }
  if (c.options.pattern == THIN_UNSTRUCTURED) c.options.sparsity = (double)draw_between(0, 37) / 37;
  if (c.options.dtype && (dtype_bytes(c.options.dtype) == 1 || one_in(2)))
    c.scale = 0.004F * (float)draw_between(1, 8);
  describe_case("pattern %d, %d:%d, sparsity %g, type %d, scale %g", c.options.pattern, c.options.kept,
                c.options.group, c.options.sparsity, c.options.dtype, c.scale);
  check_sweep(&c, DRAWN, NULL);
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
