/* Number types, sized structs, contexts and the thread pool. */
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core/tensor.h"
#include "cpu/cpu.h"
#include "cuda/host/driver.h"
#include "cuda/parts/divisor.h"
#include "weights.h"

static double value_of(uint32_t bits, int fraction_bits) {
  int bias = fraction_bits == 10 ? 15 : 127, exponent = (int)(bits >> fraction_bits);
  double fraction = bits & ((1U << fraction_bits) - 1);
  return ldexp(exponent ? fraction + (1 << fraction_bits) : fraction,
               (int)larger(exponent, 1) - bias - fraction_bits);
}

static void check_conversions(float (*widen)(uint16_t), uint16_t (*narrow)(float), int fraction_bits,
                              uint16_t infinity) {
  for (uint16_t bits = 0; bits < infinity; bits++) {
    float value = (float)value_of(bits, fraction_bits);
    float midpoint = (float)((value + value_of(bits + 1U, fraction_bits)) / 2);
    CHECK(widen(bits) == value && widen(bits | 0x8000) == -value);
    CHECK(narrow(value) == bits && narrow(-value) == (bits | 0x8000));
    CHECK(narrow(nextafterf(midpoint, 0)) == bits && narrow(nextafterf(midpoint, INFINITY)) == bits + 1);
    CHECK(narrow(midpoint) == bits + bits % 2);
  }
  CHECK(widen(infinity) == INFINITY && narrow(INFINITY) == infinity && isnan(widen(infinity + 1)));
  CHECK(isnan(widen(narrow(bits_to_float(0x7F800001)))) && isnan(widen(narrow(bits_to_float(0xFFFFFFFF)))));
}

TEST(every_16_bit_number_converts_and_rounds_to_even, ON_CPU) {
  check_conversions(f16_to_float, float_to_f16, 10, 0x7C00);
  check_conversions(bf16_to_float, float_to_bf16, 7, 0x7F80);
}

/* A reciprocal that is off shows first at the largest multiple, and just below it. */
static void check_divisor(int value) {
  const int last = INT32_MAX / value * value, numbers[] = {0, value - 1, value, last - 1, last, INT32_MAX};
  for (size_t at = 0; at < COUNT_OF(numbers); at++) {
    CHECK(quotient(numbers[at], divisor_of(value)) == numbers[at] / value);
    CHECK(remainder_of(numbers[at], divisor_of(value)) == numbers[at] % value);
  }
}

TEST(divisors_are_exact, ON_CPU) {
  for (int near = 1; near < 5000; near++) {
    check_divisor(near);
    check_divisor(INT32_MAX / near);
    check_divisor((1 << 30) / near + 1);
  }
}

TEST(structs_of_other_releases, ON_CPU) {
  test_tensor weight = random_two_four(THIN_F32, 4, 8, PLAIN);
  struct {
    thin_prune_options known;
    int64_t added;
  } newer = {{.size = sizeof newer}, 0};
  CHECK_OK(thin_prune(context, &weight.view, &weight.view, &newer.known, NULL));
  newer.added = 1;
  CHECK_REFUSED(thin_prune(context, &weight.view, &weight.view, &newer.known, NULL), THIN_UNSUPPORTED,
                "sets a field");

  thin_plan older = {.size = offsetof(thin_plan, workspace_bytes), .workspace_bytes = 77};
  CHECK_OK(thin_prune(context, &weight.view, &weight.view, NULL,
                      &(thin_call){.size = sizeof(thin_call), .plan = &older}));
  CHECK(older.kernel && older.workspace_bytes == 77 && older.size == offsetof(thin_plan, workspace_bytes));
}

TEST(reserved_fields_must_be_zero, ON_CPU) {
  test_tensor weight = random_two_four(THIN_F32, 4, 8, PLAIN), x = make_matrix(THIN_F32, 1, 8, PLAIN);
  test_tensor y = make_matrix(THIN_F32, 1, 4, PLAIN);
  thin_packed packed = pack(&weight, THIN_2_4);
  thin_linear_options linear = {.size = sizeof linear, .reserved = 1};
  CHECK_REFUSED(thin_linear(context, &x.view, &packed, &y.view, &linear, NULL), THIN_INVALID, "reserved");
  thin_gather_options gather = {.size = sizeof gather, .reserved = 1};
  CHECK_REFUSED(thin_threshold_linear(context, &x.view, &weight.view, 0, &y.view, &gather, NULL),
                THIN_INVALID, "reserved");
  check_untouched(&y);
}

static uint16_t buffer[1024];

/* Gives whether it met a marked element. */
static bool mark_elements(const thin_tensor *view, bool *marks, bool value) {
  bool met = false;
  for (int64_t at = 0; at < view->shape[0] * view->shape[1] * view->shape[2]; at++) {
    int64_t place = (uint16_t *)view->data - buffer;
    for (int64_t axis = 0, rest = at; axis < 3; rest /= view->shape[axis++])
      place += rest % view->shape[axis] * view->strides[axis];
    met |= marks[place];
    marks[place] |= value;
  }
  return met;
}

TEST(views_that_share_an_element_are_never_apart, ON_CPU) {
  for (int turn = 0; turn < 20000; turn++) {
    thin_tensor views[2];
    for (int which = 0; which < 2; which++) {
      views[which] = (thin_tensor){buffer + 500 + random_below(&seed, 12), THIN_F16, .rank = 3};
      for (int axis = 0; axis < 3; axis++) {
        views[which].shape[axis] = 1 + random_below(&seed, 3);
        views[which].strides[axis] = (random_below(&seed, 5) - 2) * (axis == 2 ? 1 : 6 + turn % 3 * axis);
      }
    }
    bool marks[COUNT_OF(buffer)] = {0};
    mark_elements(&views[0], marks, true);
    if (mark_elements(&views[1], marks, false))
      CHECK_REFUSED(check_apart(&views[0], "a", &views[1], "b"), THIN_INVALID, "a overlaps b");
  }
}

TEST(slices_of_one_buffer_are_apart, ON_CPU) {
  const thin_tensor q = {buffer, THIN_F16, 4, {2, 2, 5, 8}, {240, 8, 48, 1}}; /* of [2, 5, 3, 2, 8] */
  const thin_tensor top = {buffer, THIN_F16, 2, {3, 4}, {1, 7}};              /* of a column-major [7, 4] */
  thin_tensor v = q, bottom = top;
  v.data = buffer + 32, bottom.data = buffer + 3;
  CHECK_OK(check_apart(&q, "q", &v, "v"));
  CHECK_OK(check_apart(&v, "v", &q, "q"));
  CHECK_OK(check_apart(&top, "top", &bottom, "bottom"));
  v.data = buffer + 33;
  CHECK_REFUSED(check_apart(&v, "v", &q, "q"), THIN_INVALID, "v overlaps q");
}

#define CHECK_PLANS(function, ...)                                                            \
  do {                                                                                        \
    thin_plan plan = {sizeof plan, NULL, 77};                                                 \
    CHECK_OK(function(context, __VA_ARGS__, &(thin_call){sizeof(thin_call), .plan = &plan})); \
    CHECK(plan.kernel &&plan.workspace_bytes == 0);                                           \
  } while (0)

TEST(calls_that_only_size_fill_in_a_plan, ANYWHERE) {
  const test_tensor weight = random_two_four(THIN_F16, 4, 8, PLAIN);
  const test_tensor mask = make_tensor(THIN_U8, 4, (int64_t[]){1, 1, 2, 2}, PLAIN);
  thin_packed packed = {sizeof packed, .pattern = THIN_2_4},
              blocks = {sizeof blocks, .pattern = THIN_BLOCK16};
  CHECK_PLANS(thin_pack, &weight.view, &packed);
  CHECK_PLANS(thin_prune_and_pack, &weight.view, &packed, NULL, NULL);
  CHECK_PLANS(thin_layout_build, &mask.view, &(thin_layout){sizeof(thin_layout), .block = 16});
  CHECK_PLANS(thin_pack, &weight.view, &blocks);
  CHECK(blocks.blocks == 0); /* counting them would be running */
}

TEST(context_refuses_bad_options, ANYWHERE) {
  thin_context *made;
  thin_context_options options = {.size = sizeof options, .threads = -1};
  CHECK_REFUSED(thin_context_create(&options, &made), THIN_INVALID, "threads is -1");
  options.device = (thin_device)9;
  CHECK_REFUSED(thin_context_create(&options, &made), THIN_INVALID, "9 is not a device");
  options.device = THIN_CUDA;
  options.index = 1000;
  CHECK_REFUSED(thin_context_create(&options, &made), THIN_UNSUPPORTED,
                on_gpu() ? "there is no GPU 1000" : "");
  CHECK(made == NULL);
}

static void count_visits(int64_t begin, int64_t end, void *visits) {
  while (begin < end) atomic_fetch_add((atomic_int *)visits + begin++, 1);
}

static bool visits_each_once(int64_t count) {
  atomic_int visits[101] = {0};
  cpu_parallel_for(context, count, INFINITY, count_visits, visits);
  for (int64_t at = 0; at <= 100; at++) {
    if (visits[at] != (at < count)) return false;
  }
  return true;
}

TEST(thread_pool_visits_every_item_once_even_after_fork, ON_CPU) {
  for (int64_t count = 0; count <= 100; count++) CHECK(visits_each_once(count));
  pid_t child = fork();
  if (child == 0) {
    alarm(10);
    _exit(!visits_each_once(100));
  }
  int status;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void run_backwards(void *calls, int64_t count, thin_task task, void *argument) {
  (*(int *)calls)++;
  while (count-- > 0) task(count, count + 1, argument);
}

TEST(callers_threads_are_used_and_change_no_bit, ON_CPU) {
  test_tensor weight = random_two_four(THIN_F32, 600, 256, PLAIN), x = make_matrix(THIN_F32, 70, 256, PLAIN);
  test_tensor y = make_matrix(THIN_F32, 70, 600, PLAIN), again = make_matrix(THIN_F32, 70, 600, PLAIN);
  fill_normal(&x, 1);
  thin_packed packed = pack(&weight, THIN_2_4);
  thin_call call = call_with_workspace(1 << 20);
  int calls = 0;
  thin_context *borrowing;
  thin_context_options options = {.size = sizeof options, .parallel_for = run_backwards, .pool = &calls};
  CHECK_OK(thin_context_create(&options, &borrowing));
  thin_status status = thin_linear(borrowing, &x.view, &packed, &again.view, NULL, &call);
  thin_context_destroy(borrowing);
  CHECK_OK(status);
  CHECK_OK(thin_linear(context, &x.view, &packed, &y.view, NULL, &call));
  CHECK(calls > 0 && memcmp(y.device, again.device, y.bytes) == 0);
}

TEST(a_driver_that_compiles_ptx_needs_the_minor_version_too, ON_CPU) {
  CHECK_OK(driver_check_version(12020, 12080, false));
  CHECK_OK(driver_check_version(13000, 12080, true));
  CHECK_REFUSED(driver_check_version(13000, 13010, true), THIN_UNSUPPORTED,
                "CUDA 13.0, and this build needs 13.1");
  CHECK_REFUSED(driver_check_version(12090, 13010, false), THIN_UNSUPPORTED, "needs 13.0");
}
