/* A small test runner. One set of tests serves the CPU, the simulator and a real GPU. */
#pragma once

#include "core/context.h"
#include "core/dtype.h"
#include "reference/numbers.h"

/* The device under test. */
extern const thin_context *context;

bool on_gpu(void);
bool on_simulator(void);
bool on_real_gpu(void);

/* The types that the device's tuned kernels take: how many, and each by its number. */
int tested_dtypes(void);
thin_dtype tested_dtype(int index); /* zero past the last */

/* Seeded afresh for each test. Under any other model the linker rewrites the instruction whose flags UBSan's
 * null check reads, which then fails at random. */
extern _Thread_local uint64_t seed __attribute__((tls_model("local-exec")));

typedef enum {
  ON_CPU = 1,
  ON_SIMULATOR = 2,
  ON_REAL_GPU = 4,
  ON_GPU = ON_SIMULATOR | ON_REAL_GPU,
  ANYWHERE = 7
} places;

void register_test(const char *name, places where, kernel_target needs, void (*body)(void));

/* A test that does not apply to the device is not counted at all. */
#define TEST_FOR(name, where, needs)                               \
  static void name(void);                                          \
  __attribute__((constructor)) static void register_##name(void) { \
    register_test(#name, where, needs, name);                      \
  }                                                                \
  static void name(void)
#define TEST(name, where) TEST_FOR(name, where, TARGET_PLAIN)
#define SM90_TEST(name, where) TEST_FOR(name, where, TARGET_SM90)

/* Ends the test. */
__attribute__((noreturn, format(printf, 3, 4))) void fail_test(const char *file, int line, const char *format,
                                                               ...);

/* Words that a failure will show, to say which case of a loop it was. */
__attribute__((format(printf, 1, 2))) void describe_case(const char *format, ...);

/* A further line for it, which lasts until free_test_memory. */
__attribute__((format(printf, 1, 2))) void add_to_case(const char *format, ...);

/* Starts a case of a property test from its own seed, which a failure will show. */
void begin_drawn_case(uint64_t case_seed);
bool is_drawing(void);

void check_status(const char *file, int line, thin_status got, thin_status expected, const char *words);

#define FAIL_TEST(...) fail_test(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : FAIL_TEST("not so: %s", #condition))
#define CHECK_OK(call) check_status(__FILE__, __LINE__, (call), THIN_OK, "")
#define CHECK_REFUSED(call, status, words) check_status(__FILE__, __LINE__, (call), (status), (words))

/* Memory that lasts until free_test_memory, or the end of the test. Host memory is zeroed. */
void *host_memory(size_t bytes);
void *device_memory(size_t bytes);
void free_test_memory(void);

/* Whether --kernel leaves it in. */
bool is_kernel_wanted(const char *kernel);

/* Calls `check` for each kernel of an operation that the device runs, if it is wanted. `check`
 * returns how many cases the kernel accepted, and none at all fails the test. */
void for_each_kernel(const char *operation, int (*check)(const char *kernel));
