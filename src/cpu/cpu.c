#include "cpu/cpu.h"

#include <inttypes.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "core/status.h"
#include "cpu/thread_pool.h"

enum { MAX_THREADS = 1024 };

/* Below this many operations, handing work to other threads takes longer than doing it. */
static const double least_shared_work = 65536;

#ifdef __x86_64__
static void detect(thin_context *context) {
  unsigned brand[13] = {0}, eax, ebx, ecx = 0, edx;
  for (size_t part = 0; part < 3; part++) {
    unsigned *words = brand + 4 * part;
    __get_cpuid(0x80000002 + (unsigned)part, &words[0], &words[1], &words[2], &words[3]);
  }
  char *name = (char *)brand + strspn((char *)brand, " ");
  for (size_t end = strlen(name); end > 0 && name[end - 1] == ' '; end--) name[end - 1] = '\0';

  __get_cpuid(1, &eax, &ebx, &ecx, &edx);
  bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
              __builtin_cpu_supports("bmi2") && (ecx & bit_F16C);
  bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  context->targets = 1U << TARGET_PLAIN | (unsigned)avx2 << TARGET_AVX2 | (unsigned)avx512 << TARGET_AVX512;
  const char *widest = avx2 ? "AVX2" : "plain C";
  snprintf(context->description, sizeof context->description, "%s (%s)", name, avx512 ? "AVX-512" : widest);
}
#else
static void detect(thin_context *context) {
  context->targets = 1U << TARGET_PLAIN;
  snprintf(context->description, sizeof context->description, "CPU (plain C)");
}
#endif

int cpu_usable_cores(void) {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

thin_status cpu_open(thin_context *context, const thin_context_options *options) {
  if (options->threads < 0 || options->threads > MAX_THREADS) {
    return FAIL(THIN_INVALID, "threads is %" PRId64 "; expected 0 to %d", options->threads, MAX_THREADS);
  }
  detect(context);
  context->parallel_for = options->parallel_for;
  context->pool = options->pool;
  if (context->parallel_for) return THIN_OK;
  TRY(thread_pool_create(options->threads ? (int)options->threads : cpu_usable_cores(), &context->own_pool));
  context->parallel_for = thread_pool_run;
  context->pool = context->own_pool;
  return THIN_OK;
}

void cpu_close(thin_context *context) { thread_pool_destroy(context->own_pool); }

void cpu_parallel_for(const thin_context *context, int64_t count, double work, thin_task task,
                      void *argument) {
  if (count > 1 && work >= least_shared_work) {
    context->parallel_for(context->pool, count, task, argument);
  } else if (count > 0) {
    task(0, count, argument);
  }
}

typedef struct {
  void (*run)(const void *argument, int64_t item);
  const void *argument;
  int64_t count;
  _Atomic int64_t next;
} item_queue;

static void drain_queue(int64_t begin, int64_t end, void *argument) {
  (void)begin, (void)end;
  item_queue *queue = argument;
  for (int64_t item; (item = atomic_fetch_add(&queue->next, 1)) < queue->count;)
    queue->run(queue->argument, item);
}

void cpu_deal_items(const thin_context *context, int64_t count, double work,
                    void (*run)(const void *argument, int64_t item), const void *argument) {
  cpu_parallel_for(context, count, work, drain_queue, &(item_queue){run, argument, count, 0});
}
