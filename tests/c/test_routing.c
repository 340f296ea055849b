/* thin_sort_tokens and thin_combine_tokens. */
#include <inttypes.h>

#include "draws.h"
#include "planned_call.h"

typedef struct {
  int64_t tokens, k, experts;
  bool has_scale;
  test_tensor x, x_scale, ids, rows, offsets, places, scale;
} sorting;

static int64_t index_at(const test_tensor *tensor, int64_t at) {
  return load_index(element_at(tensor, at), tensor->view.dtype, 0);
}

/* Mostly below `count`, and half of those crowd at the start. Cut to 32 bits, the last would be 1. */
static test_tensor random_indices(thin_dtype dtype, int64_t rows, int64_t columns, int64_t count) {
  const int64_t strays[] = {-1, count, INT32_MIN, INT32_MAX, (INT64_C(1) << 32) + 1};
  test_tensor made = make_matrix(dtype, rows, columns, PLAIN);
  for (int64_t at = 0; at < made.count; at++) {
    const int64_t index = random_below(&seed, one_in(2) ? larger(count, 1) : 2);
    store_index(element_at(&made, at), dtype, 0,
                one_in(9) ? strays[random_below(&seed, COUNT_OF(strays))] : index);
  }
  upload(&made);
  return made;
}

static sorting make_sorting(thin_dtype dtype, thin_dtype id_dtype, int64_t tokens, int64_t k, int64_t columns,
                            int64_t experts) {
  sorting s = {tokens,
               k,
               experts,
               dtype_bytes(dtype) == 1,
               make_matrix(dtype, tokens, columns, PLAIN),
               make_vector(THIN_F32, tokens, PLAIN),
               random_indices(id_dtype, tokens, k, experts),
               make_matrix(dtype, tokens * k, columns, PLAIN),
               make_vector(THIN_I32, experts, PLAIN),
               make_matrix(THIN_I32, tokens, k, PLAIN),
               make_vector(THIN_F32, tokens * k, PLAIN)};
  for (int64_t at = 0; at < s.x.count; at++) {
    const uint64_t bits = random_bits(&seed);
    memcpy(element_at(&s.x, at), &bits, (size_t)dtype_bytes(dtype));
  }
  upload(&s.x);
  fill_normal(&s.x_scale, 1);
  return s;
}

static thin_status call_sorting(const sorting *s, const thin_call *call) {
  const thin_sorted_tokens sorted = {sizeof sorted, s->rows.view, s->offsets.view, s->places.view,
                                     s->scale.view};
  return thin_sort_tokens(context, &s->x.view, s->has_scale ? &s->x_scale.view : NULL, &s->ids.view, &sorted,
                          call);
}

static void check_row(const sorting *s, int64_t token, int64_t place) {
  const int64_t columns = s->x.view.shape[1];
  const size_t bytes = (size_t)dtype_bytes(s->x.view.dtype);
  for (int64_t at = 0; at < columns; at++)
    CHECK(memcmp(element_at(&s->rows, place * columns + at), element_at(&s->x, token * columns + at),
                 bytes) == 0);
  CHECK(!s->has_scale || get(&s->scale, place) == get(&s->x_scale, token));
}

static int check_sorting(sorting s, const char *kernel) {
  describe_case("%" PRId64 " tokens, %" PRId64 " of %" PRId64 " experts", s.tokens, s.k, s.experts);
  if (!was_accepted(kernel, PLAN_AND_RUN(kernel, call_sorting, &s))) return 0;
  download(&s.rows);
  download(&s.offsets);
  download(&s.places);
  (s.has_scale ? download : check_untouched)(&s.scale);
  for (int64_t expert = 0, place = 0; expert <= s.experts; expert++) {
    for (int64_t choice = 0; choice < s.ids.count; choice++) {
      const int64_t id = index_at(&s.ids, choice);
      const bool is_stray = id < 0 || id >= s.experts;
      if ((is_stray ? s.experts : id) != expert) continue;
      CHECK(index_at(&s.places, choice) == (is_stray ? -1 : place));
      check_row(&s, choice / s.k, place++);
    }
    CHECK(expert == s.experts || index_at(&s.offsets, expert) == place);
  }
  return 1;
}

PROPERTY_TEST(routing_sort_property, 4) {
  const thin_dtype dtype = one_in(3) ? THIN_F8_E4M3 : draw_float_dtype(),
                   id_dtype = one_in(2) ? THIN_I32 : THIN_I64;
  const int64_t tokens = draw_size(0, on_simulator() ? 6 : 300), k = draw_size(0, on_simulator() ? 3 : 9);
  const int64_t columns = draw_size(0, 300), experts = draw_size(1, 200);
  sorting s = make_sorting(dtype, id_dtype, tokens, k, columns, experts);
  draw_broadcast(&s.x, 2);
  draw_broadcast(&s.ids, 2);
  CHECK(check_sorting(s, NULL));
}

/* A block takes several rounds, and a warp several batches. A real card also counts in several. */
static int check_sort_seams(const char *kernel) {
  const int64_t tokens = on_simulator() ? 91 : 3001;
  check_sorting(make_sorting(THIN_I8, THIN_I32, 0, 2, 16, 3), kernel);
  check_sorting(make_sorting(THIN_F32, THIN_I32, 1, 2, 1028, 4096), kernel);
  return check_sorting(make_sorting(THIN_BF16, THIN_I64, tokens, 3, 8, 33), kernel);
}

typedef struct {
  test_tensor rows, places, weights, y;
} combination;

static combination make_combination(thin_dtype dtype, thin_dtype weight_dtype, int64_t tokens, int64_t k,
                                    int64_t columns, int64_t rows) {
  combination c = {make_matrix(dtype, rows, columns, TIGHT), random_indices(THIN_I32, tokens, k, rows),
                   make_matrix(weight_dtype, tokens, k, PLAIN), make_matrix(dtype, tokens, columns, PLAIN)};
  fill_normal(&c.rows, 1);
  for (int64_t at = 0; at < c.weights.count; at++)
    set(&c.weights, at, index_at(&c.places, at) < 0 ? NAN : random_normal(&seed));
  upload(&c.weights);
  return c;
}

static thin_status call_combination(const combination *c, const thin_call *call) {
  return thin_combine_tokens(context, &c->rows.view, &c->places.view, &c->weights.view, &c->y.view, call);
}

static int check_combination(combination c, const char *kernel) {
  const int64_t k = c.places.view.shape[1], columns = c.y.view.shape[1];
  if (!was_accepted(kernel, PLAN_AND_RUN(kernel, call_combination, &c))) return 0;
  download(&c.y);
  for (int64_t at = 0; at < c.y.count; at++) {
    double sum = 0, magnitude = 0;
    for (int64_t choice = at / columns * k; choice < (at / columns + 1) * k; choice++) {
      const int64_t place = index_at(&c.places, choice);
      if (place < 0 || place >= c.rows.view.shape[0]) continue;
      const double term = (double)get(&c.weights, choice) * get(&c.rows, place * columns + at % columns);
      sum += term;
      magnitude += fabs(term);
    }
    if (!(error_share(get(&c.y, at), sum, magnitude, THIN_IDENTITY, c.y.view.dtype) <= 1))
      FAIL_TEST("y[%" PRId64 ", %" PRId64 "] is %.9g; expected %.9g", at / columns, at % columns,
                get(&c.y, at), sum);
  }
  return 1;
}

PROPERTY_TEST(routing_combine_property, 8) {
  const thin_dtype dtype = draw_float_dtype(), weight_dtype = draw_float_dtype();
  const int64_t tokens = draw_size(0, 12), k = draw_size(0, 10), columns = draw_size(0, 300),
                rows = draw_size(0, 40);
  combination c = make_combination(dtype, weight_dtype, tokens, k, columns, rows);
  draw_broadcast(&c.rows, 2);
  CHECK(check_combination(c, NULL));
}

static int check_combine_seams(const char *kernel) {
  return check_combination(make_combination(THIN_BF16, THIN_F32, 3, 9, 1032, 20), kernel);
}

TEST(routing_kernels_at_their_seams, ANYWHERE) {
  for_each_kernel("sort_tokens", check_sort_seams);
  for_each_kernel("combine_tokens", check_combine_seams);
}

TEST(routing_refuses_bad_arguments_and_writes_nothing, ANYWHERE) {
  const sorting good = make_sorting(THIN_I8, THIN_I64, 4, 2, 8, 3);
  sorting s;
#define SORT_REFUSED(change, words) \
  (s = good, (change), CHECK_REFUSED(call_sorting(&s, NULL), THIN_INVALID, words))
  SORT_REFUSED(s.ids.view.shape[0] = 3, "expert_ids is [3, 2]; expected [4, 2]");
  SORT_REFUSED(s.rows.view.shape[0] = 4, "rows is [4, 8]; expected [8, 8]");
  SORT_REFUSED(s.offsets.view.shape[0] = 0, "there are 0 experts");
  SORT_REFUSED(s.scale.view.data = NULL, "scale has no data");
  SORT_REFUSED(s.places.view.data = s.ids.view.data, "places overlaps expert_ids");
  SORT_REFUSED(s.x.view.data = s.rows.view.data, "rows overlaps x");
  check_untouched(&good.rows);
  check_untouched(&good.offsets);

  const combination fine = make_combination(THIN_F16, THIN_F32, 4, 2, 8, 8);
  combination c;
#define COMBINE_REFUSED(change, words) \
  (c = fine, (change), CHECK_REFUSED(call_combination(&c, NULL), THIN_INVALID, words))
  COMBINE_REFUSED(c.weights.view.shape[1] = 1, "weights is [4, 1]; expected [4, 2]");
  COMBINE_REFUSED(c.y.view.dtype = THIN_BF16, "y is bf16");
  COMBINE_REFUSED(c.rows.view.data = c.y.view.data, "y overlaps rows");
  check_untouched(&fine.y);
}
