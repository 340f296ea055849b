/* Failed allocations, and long use. `--copies` covers many threads. */
#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <stdlib.h>

#include "weights.h"

/* The linker sends the library's requests here. While this is positive they count it down, and the one that
 * reaches zero fails. */
static _Thread_local int requests_left;

static bool must_fail(void) {
  if (requests_left == 0) return false;
  return --requests_left == 0;
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker chose these names */
__typeof__(calloc) __real_calloc;
__typeof__(realloc) __real_realloc;
__typeof__(pthread_create) __real_pthread_create;

void *__wrap_calloc(size_t count, size_t size) { return must_fail() ? NULL : __real_calloc(count, size); }
void *__wrap_realloc(void *data, size_t size) { return must_fail() ? NULL : __real_realloc(data, size); }

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *how, void *(*run)(void *),
                          void *argument) {
  return must_fail() ? EAGAIN : __real_pthread_create(thread, how, run, argument);
}
/* NOLINTEND(bugprone-reserved-identifier) */

/* LeakSanitizer checks that each failure frees what came before it. */
TEST(context_reports_every_failed_allocation, ON_CPU | ON_SIMULATOR) {
  thin_context_options options = {
      .size = sizeof options, .device = on_gpu() ? THIN_CUDA : THIN_CPU, .threads = 4};
  for (int failing = 1;; failing += 1 + failing / 8) {
    thin_context *made;
    requests_left = failing;
    thin_status status = thin_context_create(&options, &made);
    bool has_failed = requests_left == 0;
    requests_left = 0;
    thin_context_destroy(made);
    if (!has_failed) {
      CHECK(status == THIN_OK && failing > 3);
      return;
    }
    CHECK(status == THIN_OUT_OF_MEMORY && made == NULL);
  }
}

TEST(a_million_calls_allocate_nothing, ON_CPU) {
  test_tensor weight = random_two_four(THIN_F32, 1, 4, TIGHT), x = make_matrix(THIN_F32, 1, 4, TIGHT);
  test_tensor y = make_matrix(THIN_F32, 1, 1, TIGHT);
  fill_normal(&x, 1);
  thin_packed packed = pack(&weight, THIN_2_4);
  thin_call call = call_with_workspace(1 << 16);
  size_t in_use = mallinfo2().uordblks;
  requests_left = 1;
  for (int round = 0; round < 1000000; round++) {
    CHECK_OK(thin_linear(context, &x.view, &packed, &y.view, NULL, &call));
  }
  bool asked_for_memory = requests_left == 0;
  requests_left = 0;
  CHECK(!asked_for_memory && mallinfo2().uordblks == in_use);
}
