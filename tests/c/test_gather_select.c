/* Selection by threshold and top-k, against a sort. */
#include "draws.h"
#include "gather_cases.h"
#include "planned_call.h"
#include "ranking.h"

static bool *expected_neurons(const test_tensor *scores, int64_t length, const thin_select_options *options) {
  int64_t tokens = scores->view.shape[0], neurons = scores->view.shape[1];
  double *highest = host_memory((size_t)neurons * sizeof *highest);
  for (int64_t neuron = 0; neuron < neurons; neuron++) {
    highest[neuron] = -INFINITY;
    for (int64_t token = 0; token < tokens; token++) {
      double score = get(scores, token * neurons + neuron);
      highest[neuron] = worse(highest[neuron], options->is_signed ? score : fabs(score));
    }
  }
  bool *chosen = host_memory((size_t)neurons);
  keep_best(highest, neurons, tokens > 0 ? length : 0, chosen);
  for (int64_t at = 0; options->threshold && at < neurons; at++)
    chosen[at] &= !(highest[at] <= *options->threshold);
  return chosen;
}

static void check_select(const test_tensor *scores, int64_t length, const thin_select_options *options) {
  test_tensor indices = make_vector(length % 2 ? THIN_I64 : THIN_I32, length, length % 3 ? PLAIN : BACKWARDS);
  test_tensor count = make_vector(random_below(&seed, 2) ? THIN_I64 : THIN_I32, 1, PLAIN);
  thin_selection selection = {sizeof selection, &indices.view, &count.view};
  CHECK_OK(PLAN_AND_RUN(NULL, thin_select, context, &scores->view, &selection, options));
  download(&indices);
  download(&count);
  const bool *chosen = expected_neurons(scores, length, options);
  int64_t entry = 0;
  for (int64_t neuron = 0; neuron < scores->view.shape[1]; neuron++) {
    if (chosen[neuron]) CHECK(get_index(&indices, entry++) == neuron);
  }
  CHECK(get_index(&count, 0) == entry);
  while (entry < length) CHECK(get_index(&indices, entry++) == -1);
}

/* Half of the scores come from a few values, so that ties are common. */
static test_tensor make_scores(int64_t tokens, int64_t neurons) {
  static const float common[] = {0, -0.0F, 0.5F, -0.5F, 1, -2, INFINITY, -INFINITY, NAN};
  test_tensor scores = make_matrix((thin_dtype)(THIN_F32 + random_below(&seed, 3)), tokens, neurons,
                                   (arrangement)random_below(&seed, ARRANGEMENTS));
  for (int64_t at = 0; at < scores.count; at++) {
    size_t pick = (size_t)random_below(&seed, 2 * COUNT_OF(common));
    set(&scores, at, pick < COUNT_OF(common) ? common[pick] : random_normal(&seed));
  }
  upload(&scores);
  return scores;
}

TEST(select_agrees_with_a_sort, ANYWHERE) {
  static const float thresholds[] = {0, 0.5F, -0.5F, 1.25F};
  for (int round = 0; round < (on_simulator() ? 15 : 200); round++) {
    int64_t neurons = random_below(&seed, round % 2 ? 3000 : 40), length = random_below(&seed, neurons + 5);
    thin_select_options options = {sizeof options, round % 5 < 4 ? &thresholds[round % 5] : NULL,
                                   .is_signed = round % 3 == 0};
    describe_case("round %d: %ld of %ld", round, length, neurons);
    test_tensor scores = make_scores(1 + random_below(&seed, 3), neurons);
    check_select(&scores, length, &options);
    free_test_memory();
  }
}

PROPERTY_TEST(select_property, 6) {
  const int64_t neurons = draw_size(0, 3000), length = draw_size(0, neurons + 4);
  const float threshold = (float)draw_between(-2, 6) / 4;
  const thin_select_options options = {sizeof options, one_in(3) ? NULL : &threshold, .is_signed = one_in(2)};
  test_tensor scores = make_scores(draw_size(0, 6), neurons);
  draw_broadcast(&scores, 2);
  check_select(&scores, length, &options);
}

TEST(select_takes_empty_and_very_long_scores, ANYWHERE) {
  static const int64_t shapes[][3] = {{0, 5, 3}, {2, 0, 3}, {1, 50, 0}, {1, 70000, 30001}};
  for (size_t at = 0; at < COUNT_OF(shapes); at++) {
    describe_case("shape %zu", at);
    test_tensor scores = make_scores(shapes[at][0], shapes[at][1]);
    check_select(&scores, shapes[at][2], &(thin_select_options){.size = sizeof(thin_select_options)});
  }
}

TEST(select_names_what_is_wrong_with_a_call, ANYWHERE) {
  test_tensor scores = make_scores(1, 8), indices = make_vector(THIN_I32, 4, PLAIN);
  thin_tensor count = thin_vector(indices.view.data, THIN_I32, 1);
  thin_selection selection = {sizeof selection, &indices.view, NULL};
  thin_select_options options = {.size = sizeof options, .threshold = &(float){NAN}};
  CHECK_REFUSED(thin_select(context, &scores.view, &selection, &options, NULL), THIN_INVALID, "is NaN");
  CHECK_REFUSED(thin_select(context, &indices.view, &selection, NULL, NULL), THIN_INVALID, "scores is int32");
  selection.count = &count;
  CHECK_REFUSED(thin_select(context, &scores.view, &selection, NULL, NULL), THIN_INVALID, "count overlaps");
  check_untouched(&indices);
}
