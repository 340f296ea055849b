/* thin_prune, against sorting. */
#include "draws.h"
#include "planned_call.h"
#include "ranking.h"

#define OPTIONS(...) ((thin_prune_options){.size = sizeof(thin_prune_options), __VA_ARGS__})

static void keep_best_blocks(const double *scores, int64_t rows, int64_t columns, thin_prune_options options,
                             bool *is_kept) {
  const int64_t block = options.pattern, across = divide_up(columns, block),
                count = divide_up(rows, block) * across;
  double *squares = host_memory((size_t)count * sizeof *squares);
  bool *is_block_kept = host_memory((size_t)count);
  for (int64_t at = 0; at < rows * columns; at++)
    squares[at / columns / block * across + at % columns / block] += scores[at] * scores[at];
  drop_share(squares, count, options.sparsity, is_block_kept);
  for (int64_t at = 0; at < rows * columns; at++)
    is_kept[at] = is_block_kept[at / columns / block * across + at % columns / block];
}

static bool *expected_mask(const double *scores, int64_t rows, int64_t columns, thin_prune_options options) {
  bool *is_kept = host_memory((size_t)(rows * columns));
  if (options.pattern >= THIN_BLOCK16) {
    keep_best_blocks(scores, rows, columns, options, is_kept);
    return is_kept;
  }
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
  test_tensor scales = make_vector(THIN_F32, c->columns, layout);
  fill_with_ties(&scales);
  fill_with_ties(&weight);
  if (weight.count > 0) {
    set(&weight, weight.count / 2, NAN);
    set(&weight, weight.count / 3, -INFINITY);
  }
  upload(&weight);
  const bool is_in_place = layout == DRAWN ? one_in(2) : layout % 2;
  if (!is_in_place) draw_broadcast(&weight, 2);
  draw_broadcast(&scales, 1);
  double *before = as_doubles(&weight), *scores = as_doubles(&weight);
  for (int64_t at = 0; at < weight.count; at++)
    scores[at] = fabs(before[at] * (c->has_scales ? get(&scales, at % c->columns) : 1));
  const bool *is_kept = expected_mask(scores, c->rows, c->columns, c->options);

  test_tensor pruned = is_in_place ? weight : make_matrix(dtype, c->rows, c->columns, ODD);
  thin_prune_options options = c->options;
  options.column_scales = c->has_scales ? &scales.view : NULL;
  CHECK_OK(PLAN_AND_RUN(name, thin_prune, context, &weight.view, &pruned.view, &options));
  download(&pruned);
  for (int64_t at = 0; at < weight.count; at++) {
    double got = get(&pruned, at), expected = is_kept[at] ? before[at] : 0;
    if (!is_same(got, expected)) FAIL_TEST("element %d is %g, and should be %g", (int)at, got, expected);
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
      describe_case("case %d, turn %d", at, turn);
      check_mask(&cases[at], dtypes[turn % 3], (arrangement)(turn % ARRANGEMENTS), name);
    }
  }
  return (int)COUNT_OF(cases);
}

TEST(prune_masks_match_sorting, ANYWHERE) { for_each_kernel("prune_by_score", check_masks); }

PROPERTY_TEST(prune_property, 16) {
  mask_case c = {draw_size(0, 70), draw_size(0, 300),
                 OPTIONS(.pattern = (thin_pattern)draw_between(THIN_2_4, THIN_UNSTRUCTURED)), one_in(2)};
  if (one_in(4))
    c = (mask_case){draw_size(1, 150), draw_size(1, 150), OPTIONS(.pattern = draw_block_pattern()), false};
  if (c.options.pattern == THIN_N_M) {
    c.options.group = (int32_t)draw_size(1, 64);
    c.options.kept = (int32_t)draw_between(1, c.options.group);
  }
  if (c.options.pattern >= THIN_UNSTRUCTURED) c.options.sparsity = (double)draw_between(0, 37) / 37;
  if (c.options.pattern == THIN_UNSTRUCTURED) c.options.is_per_row = one_in(2);
  describe_case("pattern %d, %d:%d, sparsity %g, per row %d, scales %d", c.options.pattern, c.options.kept,
                c.options.group, c.options.sparsity, c.options.is_per_row, c.has_scales);
  check_mask(&c, draw_float_dtype(), DRAWN, NULL);
}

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
