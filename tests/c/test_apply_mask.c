/* thin_apply_mask, element by element. */
#include "draws.h"
#include "planned_call.h"
#include "tensors.h"

static void check_masking(thin_dtype dtype, int64_t rows, int64_t columns, arrangement layout) {
  test_tensor matrix = make_matrix(dtype, rows, columns, layout);
  test_tensor mask = make_matrix(THIN_U8, rows, divide_up(columns, 8), layout);
  for (int64_t at = 0; at < matrix.count; at++) set(&matrix, at, one_in(9) ? NAN : random_normal(&seed));
  /* Kernels have shortcuts for a piece that is all kept, and for one that is all zeros. */
  for (int64_t at = 0; at < mask.count; at++)
    *byte_at(&mask, at) = (uint8_t)(one_in(2) ? draw_between(0, 255) : 255 * draw_between(0, 1));
  upload(&matrix);
  upload(&mask);
  const double *before = as_doubles(&matrix);
  CHECK_OK(PLAN_AND_RUN(NULL, thin_apply_mask, context, &matrix.view, &mask.view));
  download(&matrix);
  for (int64_t at = 0; at < matrix.count; at++) {
    const int64_t row = at / columns, column = at % columns;
    const bool is_kept = *byte_at(&mask, row * mask.view.shape[1] + column / 8) >> column % 8 & 1;
    CHECK(is_same(get(&matrix, at), is_kept ? before[at] : 0));
  }
}

TEST(apply_mask_crosses_chunks_and_ends_within_a_piece, ANYWHERE) {
  for (thin_dtype dtype = THIN_F32; dtype <= THIN_BF16; dtype++) {
    check_masking(dtype, 9, 1032, TIGHT);
    check_masking(dtype, 2, 8203, SLICED);
    check_masking(dtype, 2, 8200, ODD);
  }
}

PROPERTY_TEST(apply_mask_property, 8) {
  check_masking(draw_float_dtype(), draw_size(0, 20), draw_size(0, 300), DRAWN);
}

TEST(apply_mask_refuses_a_mask_of_another_shape_or_no_context, ANYWHERE) {
  test_tensor matrix = make_matrix(THIN_F16, 4, 9, PLAIN), mask = make_matrix(THIN_U8, 4, 1, PLAIN);
  CHECK_REFUSED(thin_apply_mask(context, &matrix.view, &mask.view, NULL), THIN_INVALID, "mask");
  CHECK_REFUSED(thin_apply_mask(NULL, &matrix.view, &mask.view, NULL), THIN_INVALID, "context");
  check_untouched(&matrix);
}
