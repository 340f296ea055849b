/* thin_prune_and_pack and thin_decay_pruned, element by element against the plain greedy method. */
#include <inttypes.h>

#include "draws.h"
#include "planned_call.h"
#include "reference/device_memory.h"
#include "reference/greedy.h"

typedef struct {
  thin_dtype given, packed;
} type_pair;

/* A GPU takes all but the last. */
static const type_pair type_pairs[] = {{THIN_F16, THIN_F16},
                                       {THIN_BF16, THIN_BF16},
                                       {THIN_F32, THIN_F16},
                                       {THIN_F32, THIN_BF16},
                                       {THIN_F32, THIN_F32}};

static size_t type_pair_count(void) { return COUNT_OF(type_pairs) - on_gpu(); }

typedef struct {
  thin_packed forms[2]; /* the matrix and its transpose */
} both_ways;

static thin_status prune_into(both_ways *into, int count, const thin_tensor *matrix, thin_dtype dtype,
                              const char *kernel) {
  return thin_prune_and_pack(context, matrix, &into->forms[0], count == 2 ? &into->forms[1] : NULL,
                             &(thin_training_options){sizeof(thin_training_options), dtype, 0},
                             &(thin_call){.size = sizeof(thin_call), .kernel = kernel});
}

static both_ways prune_and_pack(const thin_tensor *matrix, int count, thin_dtype dtype, const char *kernel) {
  const thin_packed blank = {.size = sizeof blank, .pattern = THIN_2_4};
  both_ways made = {{blank, blank}};
  CHECK_OK(prune_into(&made, count, matrix, dtype, kernel));
  test_tensor bytes[2];
  for (int at = 0; at < count; at++) {
    bytes[at] = make_bytes(made.forms[at].bytes, is_drawing() ? 16 * random_below(&seed, 16) : 0);
    made.forms[at].data = bytes[at].view.data;
  }
  CHECK_OK(prune_into(&made, count, matrix, dtype, kernel));
  for (int at = 0; at < count; at++) download(&bytes[at]);
  return made;
}

static double *greedy_reference(const test_tensor *matrix, thin_dtype dtype) {
  double *values = as_doubles(matrix);
  for (int64_t at = 0; at < matrix->count; at++) values[at] = rounded_to(dtype, (float)values[at]);
  prune_greedily(values, matrix->view.shape[0], matrix->view.shape[1]);
  return values;
}

static double expected_at(const double *expected, const thin_packed *form, bool transposed, int64_t row,
                          int64_t column) {
  return expected[transposed ? column * form->rows + row : row * form->columns + column];
}

static void check_unpacked(const thin_packed *form, bool transposed, const double *expected) {
  test_tensor back = make_matrix(form->dtype, form->rows, form->columns, PLAIN);
  CHECK_OK(thin_unpack(context, form, &back.view, NULL));
  download(&back);
  for (int64_t at = 0; at < back.count; at++) {
    int64_t row = at / form->columns, column = at % form->columns;
    double got = get(&back, at), wanted = expected_at(expected, form, transposed, row, column);
    if (is_same(got, wanted)) continue;
    FAIL_TEST("%s[%" PRId64 ", %" PRId64 "] is %g; expected %g", transposed ? "transposed" : "packed", row,
              column, got, wanted);
  }
}

/* Unpacking skips the padding and forgives metadata out of order. A product does neither. */
static void check_product(const thin_packed *form, bool transposed, const double *expected) {
  test_tensor x = make_matrix(form->dtype, 1, form->columns, PLAIN);
  test_tensor y = make_matrix(form->dtype, 1, form->rows, PLAIN);
  fill_normal(&x, 1);
  CHECK_OK(PLAN_AND_RUN(NULL, thin_linear, context, &x.view, form, &y.view, NULL));
  download(&y);
  for (int64_t row = 0; row < form->rows; row++) {
    double sum = 0, magnitude = 0;
    for (int64_t column = 0; column < form->columns; column++) {
      double term = expected_at(expected, form, transposed, row, column) * get(&x, column);
      sum += term;
      magnitude += fabs(term);
    }
    CHECK(error_share(get(&y, row), sum, magnitude, THIN_IDENTITY, form->dtype) <= 1);
  }
}

typedef void (*matrix_check)(const test_tensor *matrix, thin_dtype dtype, int number, const char *kernel);

/* Every third matrix is full of ties, or of values that tie once they are rounded. */
static test_tensor numbered_matrix(int number, thin_dtype dtype, int64_t rows, int64_t columns,
                                   arrangement layout) {
  test_tensor matrix = make_matrix(dtype, rows, columns, layout);
  for (int64_t at = 0; at < matrix.count; at++) {
    float value = 2 * random_normal(&seed);
    set(&matrix, at, number % 3 ? value : roundf(value) * (1 + value * 0x1p-18F));
  }
  upload(&matrix);
  return matrix;
}

static void check_drawn_matrix(matrix_check check) {
  const type_pair types = type_pairs[random_below(&seed, (int64_t)type_pair_count())];
  const int number = (int)random_below(&seed, 12);
  const int64_t rows = draw_size(0, 140), columns = draw_size(0, 140);
  describe_case("rounded to %s", dtype_name(types.packed));
  test_tensor matrix = numbered_matrix(number, types.given, rows, columns, DRAWN);
  draw_broadcast(&matrix, 2);
  check(&matrix, types.packed, number, NULL);
}

static int for_each_matrix(matrix_check check, const char *kernel) {
  static const struct {
    int64_t rows, columns;
    arrangement layout;
  } cases[] = {{64, 64, TIGHT},      {1, 1, TIGHT},    {3, 2, ODD},          {5, 7, BACKWARDS},
               {70, 136, TIGHT},     {33, 67, SLICED}, {72, 35, TRANSPOSED}, {9, 130, ODD},
               {17, 40, TRANSPOSED}, {0, 8, PLAIN},    {8, 0, PLAIN},        {0, 0, PLAIN}};
  int number = 0;
  for (size_t type = 0; type < type_pair_count(); type++, number++) {
    for (size_t at = 0; at < COUNT_OF(cases); at++, number++) {
      type_pair types = type_pairs[type];
      describe_case("%s, %s to %s, %" PRId64 " x %" PRId64, kernel, dtype_name(types.given),
                    dtype_name(types.packed), cases[at].rows, cases[at].columns);
      test_tensor matrix =
          numbered_matrix(number, types.given, cases[at].rows, cases[at].columns, cases[at].layout);
      check(&matrix, types.packed, number, kernel);
      free_test_memory();
    }
  }
  return number;
}

static void check_packing(const test_tensor *matrix, thin_dtype dtype, int number, const char *kernel) {
  int count = number % 4 == 2 ? 1 : 2;
  both_ways made = prune_and_pack(&matrix->view, count, dtype, kernel);
  const double *expected = greedy_reference(matrix, dtype);
  for (int at = 0; at < count; at++) {
    const thin_packed *form = &made.forms[at];
    CHECK(form->dtype == dtype && form->rows == matrix->view.shape[at] &&
          form->columns == matrix->view.shape[!at]);
    check_unpacked(form, at, expected);
    check_product(form, at, expected);
  }
}

static int check_packing_with(const char *kernel) { return for_each_matrix(check_packing, kernel); }

TEST(training_kernels_prune_greedily_both_ways, ANYWHERE) {
  for_each_kernel("prune_and_pack", check_packing_with);
}

PROPERTY_TEST(training_prune_and_pack_property, 8) { check_drawn_matrix(check_packing); }

/* thin_prune's own tests check it against a sort. */
static void check_packing_by_rows(const test_tensor *matrix, thin_dtype dtype, int number,
                                  const char *kernel) {
  (void)number;
  test_tensor expected = make_matrix(dtype, matrix->view.shape[0], matrix->view.shape[1], PLAIN);
  for (int64_t at = 0; at < matrix->count; at++) set(&expected, at, rounded_to(dtype, get(matrix, at)));
  upload(&expected);
  CHECK_OK(thin_prune(context, &expected.view, &expected.view, NULL, NULL));
  download(&expected);
  const thin_training_options options = {sizeof options, dtype, .is_by_rows = 1};
  thin_packed made = {sizeof made, .pattern = THIN_2_4}, transposed = made;
  CHECK_REFUSED(thin_prune_and_pack(context, &matrix->view, &made, &transposed, &options, NULL), THIN_INVALID,
                "no 2:4 transpose");
  CHECK_OK(thin_prune_and_pack(context, &matrix->view, &made, NULL, &options, NULL));
  made.data = make_bytes(made.bytes, 0).view.data;
  CHECK_OK(PLAN_AND_RUN(kernel, thin_prune_and_pack, context, &matrix->view, &made, NULL, &options));
  check_unpacked(&made, false, as_doubles(&expected));
  check_product(&made, false, as_doubles(&expected));
}

static int check_rows_with(const char *kernel) { return for_each_matrix(check_packing_by_rows, kernel); }

TEST(training_kernels_prune_by_rows, ANYWHERE) { for_each_kernel("prune_and_pack", check_rows_with); }

static void check_decay(const test_tensor *matrix, thin_dtype dtype, int number, const char *kernel) {
  const thin_tensor *view = &matrix->view;
  test_tensor gradient = make_matrix(view->dtype, view->shape[0], view->shape[1],
                                     number % 2 ? SLICED : number / 2 % ARRANGEMENTS);
  fill_normal(&gradient, 1);
  const double *before = as_doubles(&gradient), *kept = greedy_reference(matrix, dtype);
  const thin_training_options options = {sizeof options, dtype, 0};
  CHECK_OK(PLAN_AND_RUN(kernel, thin_decay_pruned, context, view, 0.375F, &gradient.view, &options));
  download(&gradient);
  for (int64_t at = 0; at < gradient.count; at++) {
    double expected = before[at] + (kept[at] == 0 ? 0.375 * get(matrix, at) : 0);
    CHECK(fabs(get(&gradient, at) - expected) <= 0.501 * unit_in_last_place(expected, view->dtype));
  }
}

static int check_decay_with(const char *kernel) { return for_each_matrix(check_decay, kernel); }

TEST(training_kernels_decay_only_what_is_pruned, ANYWHERE) {
  for_each_kernel("decay_pruned", check_decay_with);
}

PROPERTY_TEST(training_decay_property, 8) { check_drawn_matrix(check_decay); }

static void check_both_unpack_to(const test_tensor *matrix, const double *expected) {
  both_ways made = prune_and_pack(&matrix->view, 2, 0, NULL);
  for (int at = 0; at < 2; at++) check_unpacked(&made.forms[at], at, expected);
}

static bool has_the_pattern(unsigned cells) {
  for (int line = 0; line < 4; line++) {
    if (__builtin_popcount(cells & 0xFU << 4 * line) > 2 || __builtin_popcount(cells & 0x1111U << line) > 2)
      return false;
  }
  return true;
}

/* Every valid placement of non-zeros, with mixed signs and with magnitudes from the whole range of the type.
 */
TEST(training_leaves_a_matrix_with_the_pattern_as_it_is, ANYWHERE) {
  enum { VALID_TILES = 7343, ACROSS = 96 };
  for (int type = 0; tested_dtype(type) && (type == 0 || !on_simulator()); type++) {
    thin_dtype dtype = tested_dtype(type);
    test_tensor matrix = make_matrix(dtype, 4 * divide_up(VALID_TILES, ACROSS), 4L * ACROSS, PLAIN);
    for (int64_t at = 0; at < matrix.count; at++) set(&matrix, at, at % 3 ? 0.0F : -0.0F);
    int64_t tile = 0, reach = dtype == THIN_F16 ? 19 : 129;
    for (unsigned cells = 0; cells < 1 << 16; cells++) {
      if (!has_the_pattern(cells)) continue;
      for (int cell = 0; cell < 16; cell++) {
        float value = ldexpf(random_normal(&seed), (int)(random_below(&seed, 2 * reach) - reach) - 5);
        if (cells >> cell & 1)
          set(&matrix, (tile / ACROSS * 4 + cell / 4) * 4 * ACROSS + tile % ACROSS * 4 + cell % 4, value);
      }
      tile++;
    }
    CHECK(tile == VALID_TILES);
    upload(&matrix);
    check_both_unpack_to(&matrix, as_doubles(&matrix));
  }
}

/* A sorting network that is right for all inputs of two values is right for any. */
TEST(training_prunes_every_tile_of_two_magnitudes, ON_CPU | ON_REAL_GPU) {
  test_tensor matrix = make_matrix(THIN_BF16, 1024, 1024, PLAIN);
  for (int64_t at = 0; at < matrix.count; at++) {
    int64_t row = at / 1024, column = at % 1024, tile = row / 4 * 256 + column / 4;
    set(&matrix, at, tile >> (row % 4 * 4 + column % 4) & 1 ? -2 : 1);
  }
  upload(&matrix);
  check_both_unpack_to(&matrix, greedy_reference(&matrix, THIN_BF16));
}

TEST(training_keeps_nan_and_infinity_first, ANYWHERE) {
  for (size_t type = 0; type < type_pair_count(); type++) {
    const float values[] = {NAN, -INFINITY, 1e30F, 3, -2, 0};
    test_tensor matrix = make_matrix(type_pairs[type].given, 16, 16, PLAIN);
    for (int64_t at = 0; at < matrix.count; at++)
      set(&matrix, at, values[random_below(&seed, COUNT_OF(values))]);
    upload(&matrix);
    both_ways made = prune_and_pack(&matrix.view, 2, type_pairs[type].packed, NULL);
    const double *expected = greedy_reference(&matrix, type_pairs[type].packed);
    for (int at = 0; at < 2; at++) check_unpacked(&made.forms[at], at, expected);
  }
}

/* Linear kernels fetch weights before the kernel ahead of them has ended, so stale bytes would show here. */
TEST(training_product_sees_the_packing_just_before_it, ON_REAL_GPU) {
  enum { SIZE = 2048, ROUNDS = 16 };
  test_tensor weights[2], x = make_matrix(THIN_F16, 1, SIZE, PLAIN),
                          y = make_matrix(THIN_F16, ROUNDS, SIZE, PLAIN);
  fill_normal(&x, 1);
  weights[0] = make_matrix(THIN_F16, SIZE, SIZE, PLAIN);
  weights[1] = make_matrix(THIN_F16, SIZE, SIZE, PLAIN);
  fill_normal(&weights[0], 1);
  for (int64_t at = 0; at < weights[0].count; at++) set(&weights[1], at, -get(&weights[0], at));
  upload(&weights[1]);
  both_ways made = prune_and_pack(&weights[0].view, 1, 0, NULL);
  for (int64_t round = 0; round < ROUNDS; round++) {
    thin_tensor row = thin_matrix((uint16_t *)y.view.data + round * SIZE, THIN_F16, 1, SIZE);
    CHECK_OK(prune_into(&made, 1, &weights[round % 2].view, 0, NULL));
    CHECK_OK(thin_linear(context, &x.view, &made.forms[0], &row, NULL, NULL));
  }
  download(&y);
  CHECK(get(&y, 0) != 0);
  for (int64_t at = SIZE; at < y.count; at++) CHECK(fabsf(get(&y, at) + get(&y, at - SIZE)) <= 0.13F);
}

/* Two rows of tiles, far apart, stand in for a matrix of more than 2^31 elements. */
TEST(training_reaches_past_2_to_the_31_elements, ON_REAL_GPU) {
  enum { ROWS = 8, COLUMNS = 64 };
  const int64_t pitch = INT64_C(5) << 26;
  test_tensor near = make_matrix(THIN_F16, ROWS, COLUMNS, PLAIN);
  fill_normal(&near, 1);
  thin_tensor far = near.view;
  far.strides[0] = pitch;
  far.data = device_memory((size_t)((ROWS - 1) * pitch + COLUMNS) * sizeof(uint16_t));
  for (int64_t row = 0; row < ROWS; row++) {
    CHECK_OK(device_copy(context, (uint16_t *)far.data + row * pitch, element_at(&near, row * COLUMNS),
                         COLUMNS * sizeof(uint16_t)));
  }
  both_ways made = prune_and_pack(&far, 2, 0, NULL);
  for (int at = 0; at < 2; at++) check_unpacked(&made.forms[at], at, greedy_reference(&near, THIN_F16));
}

TEST(training_refuses_bad_arguments, ANYWHERE) {
  test_tensor matrix = make_matrix(THIN_F16, 8, 16, PLAIN), gradient = make_matrix(THIN_F16, 8, 16, PLAIN);
  fill_normal(&matrix, 1);
  const both_ways good = prune_and_pack(&matrix.view, 2, 0, NULL);
  both_ways bad;
#define REFUSED_WITH(change, words) \
  (bad = good, (change), CHECK_REFUSED(prune_into(&bad, 2, &matrix.view, 0, NULL), THIN_INVALID, words))
  REFUSED_WITH(bad.forms[1].pattern = 0, "0 is not a pattern");
  REFUSED_WITH(bad.forms[1].bytes = 8, "and has 8");
  REFUSED_WITH(bad.forms[0].data = NULL, "packed has no data");
  REFUSED_WITH(bad.forms[1].data = NULL, "transposed has no data");
  REFUSED_WITH(bad.forms[1].data = good.forms[0].data, "transposed overlaps the packed weight");
  REFUSED_WITH(bad.forms[0].data = matrix.view.data, "matrix overlaps the packed weight");
  bad = good;
  CHECK_REFUSED(prune_into(&bad, 2, &matrix.view, THIN_BF16, NULL), THIN_UNSUPPORTED, "only fp32 is rounded");
  CHECK_REFUSED(prune_into(&bad, 2, &matrix.view, 99, NULL), THIN_INVALID, "99 is not a number type");
  CHECK_REFUSED(thin_prune_and_pack(context, &matrix.view, NULL, NULL, NULL, NULL), THIN_INVALID,
                "packed is null");
  check_unpacked(&good.forms[1], true, greedy_reference(&matrix, THIN_F16));

  thin_tensor narrow = gradient.view;
  narrow.shape[1] = 12;
  CHECK_REFUSED(thin_decay_pruned(context, &matrix.view, 1, &narrow, NULL, NULL), THIN_INVALID,
                "gradient is [8, 12]; expected [8, 16]");
  CHECK_REFUSED(thin_decay_pruned(context, &matrix.view, 1, &matrix.view, NULL, NULL), THIN_INVALID,
                "gradient overlaps matrix");
  CHECK_REFUSED(thin_decay_pruned(context, &matrix.view, NAN, &gradient.view, NULL, NULL), THIN_INVALID,
                "expected a finite number");
  check_untouched(&gradient);
}

TEST(training_on_a_gpu_says_how_to_round_fp32, ON_GPU) {
  test_tensor matrix = make_matrix(THIN_F32, 8, 16, PLAIN);
  thin_packed packed = {.size = sizeof packed, .pattern = THIN_2_4};
  CHECK_REFUSED(thin_prune_and_pack(context, &matrix.view, &packed, NULL, NULL, NULL), THIN_UNSUPPORTED,
                "name one in options.dtype");
}
