/* thin_block_softmax and its backward pass, element by element against fp64. */
#include <inttypes.h>

#include "block_layouts.h"
#include "planned_call.h"

typedef struct {
  layout_case layout;
  thin_dtype masks[3]; /* bias, key padding and attention; zero for none */
  bool is_causal, in_place;
  arrangement how;
} softmax_case;

static const float scale = 0.4F;

/* Hides a quarter, and the whole of row 5 of an attention mask. */
static test_tensor random_score_mask(thin_dtype dtype, int rank, const int64_t *shape, arrangement how) {
  test_tensor mask = make_tensor(dtype, rank, shape, how);
  for (int64_t at = 0; at < mask.count; at++) {
    bool hidden = random_below(&seed, 4) == 0 || at / shape[rank - 1] == 5;
    if (dtype == THIN_U8) {
      *byte_at(&mask, at) = hidden ? 0 : 7;
    } else {
      set(&mask, at, hidden ? -INFINITY : random_normal(&seed));
    }
  }
  upload(&mask);
  draw_broadcast(&mask, rank);
  return mask;
}

static double mask_term(const test_tensor *mask, int64_t at) {
  if (!mask->host) return 0;
  if (mask->view.dtype != THIN_U8) return get(mask, at);
  return *byte_at(mask, at) ? 0 : -INFINITY;
}

static void check_close(const test_tensor *tensor, int64_t at, double expected, double magnitude) {
  if (error_share(get(tensor, at), expected, magnitude, THIN_IDENTITY, tensor->view.dtype) <= 1) return;
  FAIL_TEST("packed element %" PRId64 " is %.9g; expected %.9g", at, get(tensor, at), expected);
}

static void check_case(softmax_case c, thin_dtype dtype, const char *kernel) {
  describe_case("%s, block %" PRId64 ", arrangement %d", dtype_name(dtype), c.layout.block, c.how);
  const layout_case *s = &c.layout;
  const test_layout l = random_layout(*s);
  const int64_t m = s->rows * s->block, n = s->columns * s->block, *numbers = packed_numbers(&l);
  const int64_t shapes[3][4] = {{s->batch, s->heads, m, n}, {s->batch, n}, {m, n}};
  test_tensor masks[3] = {0};
  const thin_tensor *views[3] = {0};
  for (int at = 0; at < 3; at++) {
    if (!c.masks[at]) continue;
    masks[at] = random_score_mask(c.masks[at], at ? 2 : 4, shapes[at], c.how);
    views[at] = &masks[at].view;
  }
  const test_tensor x = make_packed(&l, dtype, c.how), y = c.in_place ? x : make_packed(&l, dtype, c.how);
  const test_tensor dy = make_packed(&l, dtype, PLAIN), dx = c.in_place ? dy : make_packed(&l, dtype, c.how);
  fill_normal(&x, 4);
  fill_normal(&dy, 1);
  const double *logits = as_doubles(&x), *gradients = as_doubles(&dy);
  const thin_block_softmax_options options = {sizeof options, &scale,      views[0], views[1],
                                              views[2],       c.is_causal, 0};
  CHECK_OK(PLAN_AND_RUN(kernel, thin_block_softmax, context, &l.layout, &x.view, &y.view, &options));
  CHECK_OK(PLAN_AND_RUN(kernel, thin_block_softmax_backward, context, &l.layout, &y.view, &dy.view, &dx.view,
                        &options));
  download(&y);
  download(&dx);

  double *powers = host_memory((size_t)n * sizeof *powers);
  for (int64_t row = 0; row < s->batch * s->heads * m; row++) {
    const int64_t *own = numbers + row * n;
    double sum = 0, dot = 0, dot_magnitude = 0;
    for (int64_t j = 0; j < n; j++) {
      if (own[j] < 0) continue;
      double score = scale * logits[own[j]] + mask_term(&masks[0], row * n + j) +
                     mask_term(&masks[1], row / m / s->heads * n + j) + mask_term(&masks[2], row % m * n + j);
      sum += powers[j] = c.is_causal && j > row % m ? 0 : exp(score);
      dot += get(&y, own[j]) * gradients[own[j]];
      dot_magnitude += fabs(get(&y, own[j]) * gradients[own[j]]);
    }
    for (int64_t j = 0; j < n; j++) {
      if (own[j] < 0) continue;
      double expected = sum > 0 ? powers[j] / sum : 0, slope = scale * (double)get(&y, own[j]);
      check_close(&y, own[j], expected, 2 * expected);
      check_close(&dx, own[j], slope * (gradients[own[j]] - dot),
                  slope * (fabs(gradients[own[j]]) + dot_magnitude));
    }
  }
  check_spare_slots(&l, numbers, &y);
  check_spare_slots(&l, numbers, &dx);
  free_test_memory();
}

static int check_cases(const char *kernel) {
  static const softmax_case cases[] = {
      {{16, 1, 1, 1, 45, 1, 1, 90, 0}, .how = TIGHT},
      {{16, 1, 1, 1, 23, 1, 1, 90, 0}, {0, THIN_F16}, .in_place = true, .how = SLICED},
      {{16, 2, 3, 3, 2, 2, 3, 70, 1}, {THIN_F32, THIN_U8, THIN_BF16}, .how = ODD},
      {{16, 2, 2, 2, 2, 1, 1, 70, 2}, {THIN_F16, 0, THIN_U8}, true, .how = BACKWARDS},
      {{32, 1, 1, 3, 3, 1, 1, 70, 0}, .is_causal = true, .in_place = true, .how = TRANSPOSED},
      {{64, 1, 1, 1, 2, 1, 1, 100, 0}, {0, THIN_F32, THIN_U8}, .how = PLAIN},
      {{128, 1, 1, 1, 1, 1, 1, 100, 0}, .is_causal = true, .how = PLAIN},
      {{16, 1, 2, 2, 2, 1, 2, 0, 0}, .how = PLAIN},
  };
  for (size_t at = 0; at < 3 * COUNT_OF(cases); at += on_simulator() && at >= 6 ? 2 : 1)
    check_case(cases[at / 3], (thin_dtype)(THIN_F32 + at % 3), kernel);
  return COUNT_OF(cases);
}

TEST(block_softmax_kernels_with_every_option, ANYWHERE) { for_each_kernel("block_softmax", check_cases); }

PROPERTY_TEST(block_softmax_and_backward_property, 6) {
  softmax_case c = {draw_layout_case(1 << 14), .is_causal = one_in(3), .in_place = one_in(3), .how = DRAWN};
  for (int at = 0; at < 3; at++) c.masks[at] = one_in(2) ? 0 : (thin_dtype)draw_between(THIN_F32, THIN_U8);
  check_case(c, draw_float_dtype(), NULL);
}

TEST(block_softmax_refuses_bad_calls, ANYWHERE) {
  const test_layout l = random_layout((layout_case){16, 2, 2, 2, 3, 1, 2, 100, 0});
  const test_tensor x = make_packed(&l, THIN_F16, PLAIN), y = make_packed(&l, THIN_F16, PLAIN);
  const test_tensor mask = make_matrix(THIN_F16, 2, 47, PLAIN);
  thin_block_softmax_options options = {.size = sizeof options, .key_padding_mask = &mask.view};
  CHECK_REFUSED(thin_block_softmax(context, &l.layout, &x.view, &y.view, &options, NULL), THIN_INVALID,
                "key_padding_mask has 47 columns; expected 48");
  CHECK_REFUSED(thin_block_softmax(context, NULL, &x.view, &y.view, NULL, NULL), THIN_INVALID,
                "layout is null");
  CHECK_REFUSED(thin_block_softmax_backward(context, &l.layout, &y.view, &x.view, &y.view, NULL, NULL),
                THIN_INVALID, "dx overlaps y");
  check_untouched(&y);
}
