#include "harness.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "cuda/host/device.h"
#include "reference/device_memory.h"

enum { MAX_TESTS = 1024, MAX_ALLOCATIONS = 4096, MAX_COPIES = 64 };

static const char usage[] =
    "usage: thinmat-tests cpu|cuda [--only PATTERN] [--skip PATTERN] [--kernel PATTERN] [--copies N]\n"
    "With --copies, that many threads run each test at once, on one context.";

const thin_context *context;
_Thread_local uint64_t seed;

static struct {
  const char *name;
  places where;
  kernel_target needs;
  void (*body)(void);
} tests[MAX_TESTS];
static size_t test_count;

static _Thread_local struct {
  void *data;
  bool on_device;
} allocations[MAX_ALLOCATIONS];
static _Thread_local size_t allocation_count;

static _Thread_local jmp_buf test_end;
static _Thread_local char current_case[256], case_details[2048];
static _Thread_local uint64_t drawn_seed; /* zero outside property tests */
static const char *only = "*", *skip = "", *kernel_pattern = "*";
static long copies = 1;

extern const cuda_image *const test_images[];

bool on_gpu(void) { return context->cuda != NULL; }
bool on_simulator(void) { return strncmp(thin_context_describe(context), "Simulated", 9) == 0; }
bool on_real_gpu(void) { return on_gpu() && !on_simulator(); }

int tested_dtypes(void) { return on_gpu() ? 2 : 3; }

thin_dtype tested_dtype(int index) {
  static const thin_dtype dtypes[] = {THIN_F16, THIN_BF16, THIN_F32};
  return index < tested_dtypes() ? dtypes[index] : 0;
}

void register_test(const char *name, places where, kernel_target needs, void (*body)(void)) {
  if (test_count == MAX_TESTS) abort();
  tests[test_count].name = name;
  tests[test_count].where = where;
  tests[test_count].needs = needs;
  tests[test_count++].body = body;
}

void describe_case(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(current_case, sizeof current_case, format, arguments);
  va_end(arguments);
}

void add_to_case(const char *format, ...) {
  size_t used = strlen(case_details);
  if (used + 4 > sizeof case_details) return;
  used += (size_t)sprintf(case_details + used, "\n  ");
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(case_details + used, sizeof case_details - used, format, arguments);
  va_end(arguments);
}

void begin_drawn_case(uint64_t case_seed) {
  seed = drawn_seed = case_seed;
  *current_case = '\0';
}

bool is_drawing(void) { return drawn_seed != 0; }

void fail_test(const char *file, int line, const char *format, ...) {
  printf("%s:%d: %s%s", file, line, current_case, *current_case ? ": " : "");
  va_list arguments;
  va_start(arguments, format);
  vprintf(format, arguments);
  va_end(arguments);
  puts(case_details);
  if (is_drawing()) printf("  to repeat it: THIN_TEST_SEED=%" PRIu64 " THIN_TEST_CASES=1\n", drawn_seed);
  longjmp(test_end, 1);
}

void check_status(const char *file, int line, thin_status got, thin_status expected, const char *words) {
  const char *message = got == THIN_OK ? "" : thin_last_error();
  if (got == expected && strstr(message, words)) return;
  fail_test(file, line, "expected status %d \"%s\", got %d \"%s\"", expected, words, got, message);
}

static void *own(void *data, bool on_device) {
  CHECK(allocation_count < MAX_ALLOCATIONS);
  allocations[allocation_count].data = data;
  allocations[allocation_count++].on_device = on_device;
  return data;
}

void *host_memory(size_t bytes) {
  void *data = calloc(bytes + 1, 1);
  CHECK(data);
  return own(data, false);
}

void *device_memory(size_t bytes) {
  void *data;
  CHECK_OK(device_allocate(context, bytes, &data));
  return own(data, true);
}

void free_test_memory(void) {
  *case_details = '\0';
  while (allocation_count > 0) {
    allocation_count--;
    if (allocations[allocation_count].on_device) {
      device_free(context, allocations[allocation_count].data);
    } else {
      free(allocations[allocation_count].data);
    }
  }
}

bool is_kernel_wanted(const char *kernel) { return fnmatch(kernel_pattern, kernel, FNM_EXTMATCH) == 0; }

void for_each_kernel(const char *operation, int (*check)(const char *kernel)) {
  const char *name, *serves;
  int kernels = 0;
  for (size_t at = 0; (name = thin_kernel_name(context, at, &serves)); at++) {
    if (strcmp(serves, operation) != 0) continue;
    kernels++;
    if (!is_kernel_wanted(name)) continue;
    if (check(name) == 0) FAIL_TEST("no case reaches the listed kernel %s", name);
    free_test_memory();
  }
  CHECK(kernels > 0);
}

static bool applies(size_t test) {
  places here = on_simulator() ? ON_SIMULATOR : ON_REAL_GPU;
  if (!on_gpu()) here = ON_CPU;
  return (tests[test].where & here) &&
         (tests[test].needs == TARGET_PLAIN || context_runs(context, tests[test].needs)) &&
         fnmatch(only, tests[test].name, FNM_EXTMATCH) == 0 &&
         fnmatch(skip, tests[test].name, FNM_EXTMATCH) != 0;
}

typedef struct {
  size_t test;
  pthread_t thread;
  bool passed;
} test_copy;

static void *run_copy(void *argument) {
  test_copy *copy = argument;
  seed = 1;
  drawn_seed = 0;
  *current_case = '\0';
  if (setjmp(test_end) == 0) {
    tests[copy->test].body();
    copy->passed = true;
  }
  free_test_memory();
  return NULL;
}

static bool passes(size_t test) {
  test_copy all[MAX_COPIES] = {{.test = test}};
  for (long at = 1; at < copies; at++) {
    all[at].test = test;
    if (pthread_create(&all[at].thread, NULL, run_copy, &all[at]) != 0) abort();
  }
  run_copy(all);
  for (long at = 1; at < copies; at++) {
    pthread_join(all[at].thread, NULL);
    all->passed &= all[at].passed;
  }
  return all->passed;
}

static thin_status open_device(const char *name, thin_context **made) {
  bool is_gpu = strcmp(name, "cuda") == 0, switched;
  /* An odd number of threads, so that work is cut unevenly. */
  thin_context_options options = {
      .size = sizeof options, .device = is_gpu ? THIN_CUDA : THIN_CPU, .threads = 3};
  thin_status status = thin_context_create(&options, made);
  if (status != THIN_OK || !is_gpu || (status = cuda_enter((*made)->cuda, &switched)) != THIN_OK)
    return status;
  status = cuda_load_images(*made, test_images);
  cuda_leave(switched);
  return status;
}

int main(int count, char **words) {
  bool understood = count % 2 == 0 && (strcmp(words[1], "cpu") == 0 || strcmp(words[1], "cuda") == 0);
  for (int at = 2; understood && at < count; at += 2) {
    if (strcmp(words[at], "--only") == 0) {
      only = words[at + 1];
    } else if (strcmp(words[at], "--skip") == 0) {
      skip = words[at + 1];
    } else if (strcmp(words[at], "--copies") == 0) {
      copies = strtol(words[at + 1], NULL, 10);
      understood = copies >= 1 && copies <= MAX_COPIES;
    } else {
      understood = strcmp(words[at], "--kernel") == 0;
      kernel_pattern = words[at + 1];
    }
  }
  thin_context *made = NULL;
  if (!understood || open_device(words[1], &made) != THIN_OK) {
    puts(understood ? thin_last_error() : usage);
    thin_context_destroy(made);
    return 2;
  }
  context = made;
  setvbuf(stdout, NULL, _IOLBF, 0);
  printf("testing on %s\n", thin_context_describe(context));
  int passed = 0, failed = 0;
  for (size_t test = 0; test < test_count; test++) {
    if (!applies(test)) continue;
    bool good = passes(test);
    printf("%s %s\n", good ? "ok  " : "FAIL", tests[test].name);
    passed += good;
    failed += !good;
  }
  thin_context_destroy(made);
  printf("%d passed, %d failed\n", passed, failed);
  return failed > 0 || passed == 0;
}
