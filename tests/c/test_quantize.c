/* thin_quantize, against a search. */
#include <inttypes.h>

#include "draws.h"
#include "eight_bit_cases.h"
#include "planned_call.h"

static void check_quantized(const test_tensor *matrix, thin_dtype dtype, arrangement layout,
                            const char *kernel) {
  int64_t rows = matrix->view.shape[0], columns = matrix->view.shape[1];
  test_tensor values = make_matrix(dtype, rows, columns, layout), scale = make_vector(THIN_F32, rows, layout);
  describe_case("%s to %s, %" PRId64 " columns", dtype_name(matrix->view.dtype), dtype_name(dtype), columns);
  CHECK_OK(PLAN_AND_RUN(kernel, thin_quantize, context, &matrix->view, &values.view, &scale.view));
  download(&values);
  download(&scale);
  double *expected = as_doubles(matrix);
  for (int64_t row = 0; row < rows; row++) {
    bool is_finite = true;
    for (int64_t at = 0; at < columns; at++) is_finite &= isfinite(expected[row * columns + at]);
    CHECK(is_finite ? get(&scale, row) == quantize_row(expected + row * columns, columns, dtype)
                    : isnan(get(&scale, row)));
    for (int64_t at = row * columns; at < (row + 1) * columns; at++) {
      double got = value_of(*byte_at(&values, at), dtype);
      if (got != (is_finite ? expected[at] : 0))
        FAIL_TEST("element %" PRId64 " is %g; expected %g", at, got, expected[at]);
    }
  }
}

static int check_quantizing(const char *kernel) {
  const struct {
    int64_t columns;
    arrangement from, to;
  } cases[] = {{0, PLAIN, PLAIN},
               {8, TIGHT, TIGHT},
               {8200, SLICED, SLICED},
               {301, ODD, TRANSPOSED},
               {264, PLAIN, BACKWARDS}};
  const float sizes[] = {1, 1e-5F, 0, 1e4F, 1e-38F, 1, 1};
  for (size_t at = 0; at < 3 * COUNT_OF(cases); at++) {
    int64_t columns = cases[at / 3].columns;
    test_tensor matrix =
        make_matrix((thin_dtype)(THIN_F32 + at % 3), COUNT_OF(sizes), columns, cases[at / 3].from);
    for (int64_t index = 0; index < matrix.count; index++)
      set(&matrix, index, sizes[index / columns] * random_normal(&seed));
    if (columns > 0) {
      set(&matrix, columns - 1, -9); /* the largest is last */
      set(&matrix, 5 * columns + 3, NAN);
      set(&matrix, matrix.count - 1, -INFINITY);
    }
    upload(&matrix);
    for (int type = 0; type < 2; type++)
      check_quantized(&matrix, value_dtypes[type], cases[at / 3].to, kernel);
  }
  return 1;
}

TEST(quantize_kernels_match_a_search, ANYWHERE) { for_each_kernel("quantize", check_quantizing); }

PROPERTY_TEST(quantize_property, 8) {
  const thin_dtype dtype = draw_float_dtype();
  const int64_t rows = draw_size(0, 12), columns = draw_size(0, 2100);
  test_tensor matrix = make_matrix(dtype, rows, columns, DRAWN);
  fill_normal(&matrix, ldexpf(1, (int)draw_between(-20, 15)));
  draw_broadcast(&matrix, 2);
  check_quantized(&matrix, value_dtypes[one_in(2)], DRAWN, NULL);
}

/* With the limit in the row, nothing is scaled, so every midpoint is a true tie. */
static int check_ties(const char *kernel) {
  for (int type = 0; type < 2; type++) {
    thin_dtype dtype = value_dtypes[type];
    int last = dtype == THIN_I8 ? 127 : 126;
    test_tensor matrix = make_matrix(THIN_F16, 1, 256, PLAIN);
    for (int at = 0; at < 256; at++) {
      double middle = (value_of((uint8_t)smaller(at / 2, last), dtype) +
                       value_of((uint8_t)smaller(at / 2 + 1, last), dtype)) /
                      2;
      set(&matrix, at, (float)(at % 2 ? -middle : middle));
    }
    upload(&matrix);
    check_quantized(&matrix, dtype, PLAIN, kernel);
  }
  return 1;
}

TEST(quantize_kernels_round_ties_to_even, ANYWHERE) { for_each_kernel("quantize", check_ties); }
