/* The gathered and thresholded products and MLPs, element by element against fp64. */
#include "draws.h"
#include "gather_cases.h"
#include "planned_call.h"
#include "reference/device_memory.h"

static const thin_dtype dtypes[] = {THIN_F16, THIN_BF16, THIN_F32};

static void describe(const gather_recipe *r) {
  describe_case("operation %d, %s, %ld tokens, %ld x %ld, %ld of %ld indices, layouts %d %d %d, gated %d",
                r->operation, dtype_name(r->dtype), r->tokens, r->neurons, r->hidden, r->count, r->length,
                r->x, r->weights, r->others, r->gated);
}

/* Returns whether the kernel took the case. */
static bool check_recipe(gather_recipe recipe, const char *kernel) {
  describe(&recipe);
  gather_case c = make_gather_case(recipe);
  bool ran = was_accepted(kernel, run_gather_case(&c, kernel));
  if (ran) check_gather_case(&c);
  free_test_memory();
  return ran;
}

/* Draws everything but the operation and the sizes. */
static gather_recipe random_recipe(gather_operation operation, int64_t tokens, int64_t neurons,
                                   int64_t hidden, int64_t length) {
  return (gather_recipe){.operation = operation,
                         .dtype = dtypes[random_below(&seed, COUNT_OF(dtypes))],
                         .tokens = tokens,
                         .neurons = neurons,
                         .hidden = hidden,
                         .length = length,
                         .count = random_below(&seed, 3) ? -1 : random_below(&seed, length + 1),
                         .x = (arrangement)random_below(&seed, ODD),
                         .weights = (arrangement)random_below(&seed, ODD),
                         .others = (arrangement)random_below(&seed, ARRANGEMENTS),
                         .activation = (thin_activation)random_below(&seed, THIN_SQUARED_RELU + 1),
                         .gated = random_below(&seed, 3) != 0,
                         .biased = random_below(&seed, 2),
                         .wide = random_below(&seed, 2)};
}

static void check_drawn_recipe(gather_operation operation) {
  int64_t tokens, neurons, hidden, length;
  do {
    tokens = draw_size(0, one_in(2) ? 4 : 40);
    neurons = draw_size(1, 200);
    hidden = draw_size(0, 600);
    length = draw_size(0, 200);
  } while ((tokens + 8) * larger(neurons, length) * hidden > 1 << 17);
  check_recipe(random_recipe(operation, tokens, neurons, hidden, length), NULL);
}

PROPERTY_TEST(gather_gemv_property, 6) { check_drawn_recipe(GATHER_GEMV); }
PROPERTY_TEST(gather_transposed_gemv_property, 6) { check_drawn_recipe(GATHER_TRANSPOSED_GEMV); }
PROPERTY_TEST(gather_mlp_property, 6) { check_drawn_recipe(GATHER_MLP); }
PROPERTY_TEST(gather_threshold_linear_property, 6) { check_drawn_recipe(THRESHOLD_LINEAR); }
PROPERTY_TEST(gather_threshold_mlp_property, 6) { check_drawn_recipe(THRESHOLD_MLP); }

/* Each shape is tokens, neurons, hidden and indices. They cross the seams: part-filled tiles of each kind,
 * rows that take several rounds of loads, and lists that take several chunks. */
static int check_seams(const char *kernel) {
  static const int64_t shapes[][4] = {{1, 70, 136, 37},  {3, 9, 2568, 5},    {1, 60, 4104, 70},
                                      {67, 21, 24, 40},  {2, 150, 136, 333}, {1, 2400, 8, 2300},
                                      {9, 300, 328, 290}};
  int accepted = 0;
  for (size_t at = 0; at < COUNT_OF(shapes) - on_simulator(); at++) {
    for (int operation = 0; operation < GATHER_OPERATIONS; operation++) {
      const int64_t *s = shapes[at];
      if (on_simulator() && s[1] > 1000 && has_first_stage(operation)) continue;
      gather_recipe recipe = random_recipe(operation, s[0], s[1], s[2], s[3]);
      for (size_t type = 0, taken = 0; type < COUNT_OF(dtypes) && !(taken && on_simulator()); type++) {
        recipe.dtype = dtypes[(type + at + (size_t)operation) % COUNT_OF(dtypes)];
        taken = check_recipe(recipe, kernel);
        accepted += (int)taken;
      }
    }
  }
  return accepted;
}

TEST(gather_kernels_at_their_seams, ANYWHERE) { for_each_kernel("gather", check_seams); }

static int check_large(const char *kernel) {
  int accepted = 0;
  for (int operation = 0; operation < GATHER_OPERATIONS; operation++) {
    gather_recipe recipe = random_recipe(operation, 1 + operation % 2, 20000, 72, 19000);
    accepted += check_recipe(recipe, kernel);
    recipe.dtype = recipe.dtype == THIN_F32 ? THIN_F16 : THIN_F32;
    accepted += check_recipe(recipe, kernel);
  }
  return accepted;
}

TEST(gather_kernels_with_long_lists, ON_REAL_GPU) { for_each_kernel("gather", check_large); }

static int check_repeats(const char *kernel) {
  int accepted = 0;
  for (size_t type = 1; type < COUNT_OF(dtypes); type++) {
    gather_recipe recipe =
        random_recipe(type == 1 ? GATHER_MLP : THRESHOLD_MLP, (int64_t)type, on_simulator() ? 70 : 1500,
                      on_simulator() ? 32 : 520, on_simulator() ? 70 : 1400);
    recipe.dtype = dtypes[type];
    describe(&recipe);
    gather_case c = make_gather_case(recipe);
    if (!was_accepted(kernel, run_gather_case(&c, kernel))) continue;
    const char *first = copy_of_mirror(&c.y);
    CHECK_OK(device_fill(context, c.y.device, 0xFF, c.y.bytes));
    CHECK_OK(run_gather_case(&c, kernel));
    CHECK(memcmp(first, c.y.host, c.y.bytes) == 0);
    accepted++;
  }
  return accepted;
}

TEST(gather_kernels_repeat_bit_for_bit, ANYWHERE) { for_each_kernel("gather", check_repeats); }

TEST(gather_takes_none_one_two_or_all_indices_at_any_batch, ANYWHERE) {
  static const int64_t lengths[] = {0, 1, 2, 24}, batches[] = {1, 5, 64};
  for (int operation = 0; operation <= GATHER_MLP; operation++) {
    for (size_t at = 0; at < COUNT_OF(lengths) * COUNT_OF(batches); at++) {
      gather_recipe recipe = random_recipe(operation, batches[at % 3], 24, 16, lengths[at / 3]);
      recipe.count = -1;
      check_recipe(recipe, NULL);
    }
  }
}

TEST(gather_takes_any_sizes_and_strides, ANYWHERE) {
  for (int round = 0; round < (on_simulator() ? 30 : 300); round++) {
    int64_t tokens = random_below(&seed, 7), neurons = 1 + random_below(&seed, 40);
    int64_t hidden = random_below(&seed, 90), length = random_below(&seed, 50);
    gather_recipe recipe = random_recipe(round % GATHER_OPERATIONS, tokens, neurons, hidden, length);
    recipe.x = (arrangement)random_below(&seed, ARRANGEMENTS);
    recipe.weights = (arrangement)random_below(&seed, ARRANGEMENTS);
    check_recipe(recipe, NULL);
  }
}

TEST(gather_takes_weights_with_no_neurons_or_no_columns, ANYWHERE) {
  for (int operation = 0; operation < GATHER_OPERATIONS; operation++) {
    check_recipe(random_recipe(operation, 2, 0, 16, 0), NULL);
    check_recipe(random_recipe(operation, 2, 5, 0, 3), NULL);
  }
}

static gather_case small_case(gather_operation operation) {
  return make_gather_case((gather_recipe){operation, THIN_F16, 2, 12, 16, .length = 6, .count = 5, PLAIN,
                                          PLAIN, PLAIN, THIN_RELU, .gated = true, .biased = true,
                                          .wide = true});
}

TEST(gather_threshold_lets_nan_through_to_its_own_token, ANYWHERE) {
  for (int operation = THRESHOLD_LINEAR; operation <= THRESHOLD_MLP; operation++) {
    gather_case c = small_case(operation);
    for (int which = operation == THRESHOLD_MLP ? GATE : DOWN; which < WEIGHTS; which++) {
      fill_normal(&c.weights[which], 1);
      fill_normal(&c.biases[which], 1);
    }
    set(&c.x, 0, NAN);
    upload(&c.x);
    CHECK_OK(run_gather_case(&c, NULL));
    for (int64_t at = 0; at < c.y.count; at++) CHECK(!!isnan(get(&c.y, at)) == (at < c.y.count / 2));
  }
}

/* Expects NaN in exactly the outputs that entry `entry` reaches, or in all for a negative one. */
static void check_poisoned_or_refused(const gather_case *c, int64_t entry, const char *words) {
  if (!on_gpu()) {
    CHECK_REFUSED(run_gather_case(c, NULL), THIN_INVALID, words);
    check_untouched(&c->y);
    return;
  }
  CHECK_OK(device_fill(context, c->y.view.data, 0, (size_t)c->y.count * 2));
  CHECK_OK(run_gather_case(c, NULL));
  for (int64_t at = 0; at < c->y.count; at++) {
    bool reached = entry < 0 || c->recipe.operation != GATHER_GEMV || at % c->recipe.length == entry;
    CHECK(!!isnan(get(&c->y, at)) == reached);
  }
}

TEST(gather_never_follows_a_bad_index_or_count, ANYWHERE) {
  static const int64_t bad[] = {-1, 12, INT64_C(1) << 32, INT64_MIN};
  for (int operation = 0; operation <= GATHER_MLP; operation++) {
    for (size_t at = 0; at < COUNT_OF(bad); at++) {
      describe_case("operation %d, value %ld", operation, bad[at]);
      gather_case c = small_case(operation);
      set_index(&c.indices, 3, bad[at]);
      upload(&c.indices);
      check_poisoned_or_refused(&c, 3, "and there are 12 neurons");
      c = small_case(operation);
      set_index(&c.count, 0, bad[at] == 12 ? 7 : bad[at]);
      upload(&c.count);
      check_poisoned_or_refused(&c, -1, "expected 0 to 6");
    }
  }
}

#define CHECK_CHANGE_REFUSED(operation, change, words)                          \
  do {                                                                          \
    gather_case c = small_case(operation);                                      \
    gather_call bad = operands_on_device(&c);                                   \
    change;                                                                     \
    CHECK_REFUSED(gather_call_run(context, &bad, NULL), THIN_INVALID, (words)); \
    check_untouched(&c.y);                                                      \
  } while (0)

TEST(gather_names_what_is_wrong_with_a_call, ANYWHERE) {
  thin_tensor turned = make_matrix(THIN_F16, 16, 12, PLAIN).view;
  const char *layout = "[16, 12]; expected [neurons, hidden]";
  for (int which = 0; which < WEIGHTS; which++)
    CHECK_CHANGE_REFUSED(GATHER_MLP, bad.weights[which] = turned, layout);
  CHECK_CHANGE_REFUSED(THRESHOLD_MLP, bad.weights[DOWN] = turned, "down_t is [16, 12]");
  CHECK_CHANGE_REFUSED(GATHER_MLP, bad.weights[GATE].rank = 0, "a gate_bias and no gate");
  CHECK_CHANGE_REFUSED(GATHER_MLP, (void)bad, "needs a workspace");
  CHECK_CHANGE_REFUSED(GATHER_GEMV, bad.x.dtype = THIN_BF16, "x is bf16; expected fp16");
  CHECK_CHANGE_REFUSED(GATHER_GEMV, bad.indices.dtype = THIN_F32, "expected int32 or int64");
  CHECK_CHANGE_REFUSED(GATHER_GEMV, bad.count.shape[0] = 2, "count is [2]");
  CHECK_CHANGE_REFUSED(GATHER_GEMV, bad.biases[UP].shape[0] = 6, "bias is [6]; expected [12]");
  CHECK_CHANGE_REFUSED(GATHER_GEMV, bad.y.data = bad.weights[UP].data, "y overlaps weight");
  CHECK_CHANGE_REFUSED(GATHER_TRANSPOSED_GEMV, bad.x.shape[1] = 5, "x is [2, 5]; expected [2, 6]");
  CHECK_CHANGE_REFUSED(GATHER_TRANSPOSED_GEMV, bad.activation = 9, "not an activation");
  CHECK_CHANGE_REFUSED(THRESHOLD_LINEAR, bad.threshold = -1, "threshold is -1");
  CHECK_CHANGE_REFUSED(THRESHOLD_MLP, bad.threshold = NAN, "threshold is nan");
  CHECK_REFUSED(thin_gather_mlp(context, &turned, NULL, NULL, &turned, NULL), THIN_INVALID,
                "selection is null");
  CHECK_REFUSED(thin_threshold_mlp(context, &turned, NULL, 0, &turned, NULL), THIN_INVALID, "mlp is null");
}

/* Only the last row is ever touched, so the memory before it is never committed on the CPU. */
TEST(gather_reaches_rows_past_2_to_the_31_elements, ON_CPU | ON_REAL_GPU) {
  enum { PITCH = 1 << 28, ROWS = 10, HIDDEN = 16 };
  char *memory = device_memory(((size_t)PITCH * (ROWS - 1) + HIDDEN) * 2);
  for (int operation = 0; operation <= GATHER_TRANSPOSED_GEMV; operation++) {
    gather_case c = make_gather_case(
        (gather_recipe){operation, THIN_BF16, 1, ROWS, HIDDEN, .length = ROWS, .count = 1, .wide = false});
    test_tensor *weight = &c.weights[operation == GATHER_GEMV ? UP : DOWN];
    CHECK_OK(device_copy(context, memory + (size_t)PITCH * (ROWS - 1) * 2,
                         element_at(weight, (ROWS - 1L) * HIDDEN), 2L * HIDDEN));
    thin_tensor near = weight->view;
    weight->view.data = memory;
    weight->view.strides[0] = PITCH;
    CHECK_OK(run_gather_case(&c, NULL));
    weight->view = near;
    check_gather_case(&c);
  }
}
