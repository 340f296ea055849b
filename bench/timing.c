/* Contenders take turns in shuffled order, so that clocks and power treat all alike. On a GPU a turn replays
 * a CUDA graph between two events, which leaves out the host's share of a call. */
#include <stdlib.h>
#include <time.h>

#include "bench.h"
#include "cuda/host/driver.h"
#include "reference/numbers.h"

enum {
  ROUNDS = 7,
  LEAST_GRAPH_US = 1500, /* so that the gap between two replays does not count */
  MOST_GRAPH_CALLS = 256,
  CAPTURE_RELAXED = 2,
};

#define TIMING_ENTRIES(ENTRY)                                                      \
  ENTRY(cuStreamCreate, void **stream, unsigned flags)                             \
  ENTRY(cuStreamBeginCapture, void *stream, int mode)                              \
  ENTRY(cuStreamEndCapture, void *stream, void **graph)                            \
  ENTRY(cuGraphInstantiateWithFlags, void **runnable, void *graph, uint64_t flags) \
  ENTRY(cuGraphLaunch, void *runnable, void *stream)                               \
  ENTRY(cuGraphDestroy, void *graph)                                               \
  ENTRY(cuGraphExecDestroy, void *runnable)                                        \
  ENTRY(cuEventCreate, void **event, unsigned flags)                               \
  ENTRY(cuEventRecord, void *event, void *stream)                                  \
  ENTRY(cuEventElapsedTime, float *milliseconds, void *start, void *stop)

static struct { TIMING_ENTRIES(DRIVER_FIELD) } gpu;
static void *events[2];

#define GPU(name, ...) driver_check(gpu.name(__VA_ARGS__), #name)

/* A contender's unit of work: `calls` calls, which on a GPU are one graph. */
typedef struct {
  void *graph;
  int64_t calls, repeats, next_copy;
  double samples[ROUNDS];
} turn;

double clock_us(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec * 1e6 + (double)now.tv_nsec * 1e-3;
}

thin_status timing_open(bench *run) {
  if (!run->context->cuda) return THIN_OK;
#define RESOLVE(name, ...) &&driver_resolve(#name, &gpu.name)
  if (!(true TIMING_ENTRIES(RESOLVE))) return FAIL(THIN_UNSUPPORTED, "this CUDA driver cannot time graphs");
  TRY(GPU(cuEventCreate, &events[0], 0));
  TRY(GPU(cuEventCreate, &events[1], 0));
  return GPU(cuStreamCreate, &run->stream, 0);
}

static thin_status make_calls(const contender *each, turn *unit) {
  for (int64_t call = 0; call < unit->calls; call++)
    TRY(each->call(each->state, unit->next_copy++ % each->copies));
  return THIN_OK;
}

static thin_status capture(const bench *run, const contender *each, turn *unit) {
  void *graph = NULL;
  TRY(GPU(cuStreamBeginCapture, run->stream, CAPTURE_RELAXED));
  thin_status status = make_calls(each, unit);
  TRY(GPU(cuStreamEndCapture, run->stream, &graph));
  if (status == THIN_OK) status = GPU(cuGraphInstantiateWithFlags, &unit->graph, graph, 0);
  gpu.cuGraphDestroy(graph);
  return status;
}

static thin_status run_units(const bench *run, const contender *each, turn *unit, int64_t count) {
  while (count-- > 0)
    TRY(unit->graph ? GPU(cuGraphLaunch, unit->graph, run->stream) : make_calls(each, unit));
  return THIN_OK;
}

/* Microseconds a call. An untimed unit goes first, which wakes threads and keeps the GPU's queue from running
 * dry. */
static thin_status take_turn(const bench *run, const contender *each, turn *unit, double *us) {
  TRY(run_units(run, each, unit, 1));
  double start = clock_us();
  if (run->stream) TRY(GPU(cuEventRecord, events[0], run->stream));
  TRY(run_units(run, each, unit, unit->repeats));
  *us = clock_us() - start;
  if (run->stream) {
    float milliseconds;
    TRY(GPU(cuEventRecord, events[1], run->stream));
    TRY(DRIVER(cuStreamSynchronize, run->stream));
    TRY(GPU(cuEventElapsedTime, &milliseconds, events[0], events[1]));
    *us = 1e3 * milliseconds;
  }
  *us /= (double)(unit->calls * unit->repeats);
  return THIN_OK;
}

static thin_status plan_turn(const bench *run, const contender *each, turn *unit) {
  double us;
  *unit = (turn){.calls = 1, .repeats = run->stream ? 4 : 1};
  TRY(take_turn(run, each, unit, &us));
  us = fmax(us, 0.01);
  if (run->stream) {
    unit->calls = round_up((int64_t)fmin(ceil(LEAST_GRAPH_US / us), MOST_GRAPH_CALLS), each->copies);
    TRY(capture(run, each, unit));
  }
  unit->repeats = (int64_t)ceil(run->milliseconds * 1e3 / ROUNDS / (us * (double)unit->calls));
  return THIN_OK;
}

static int compare_doubles(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static thin_status take_all_turns(const bench *run, contender *contenders, turn *units, size_t *order,
                                  size_t count) {
  uint64_t seed = 1;
  for (size_t at = 0; at < count; at++) TRY(plan_turn(run, &contenders[at], &units[at]));
  for (int round = 0; round < ROUNDS; round++) {
    for (size_t at = 0; at < count; at++) {
      size_t other = (size_t)random_below(&seed, (int64_t)at + 1);
      order[at] = order[other];
      order[other] = at;
    }
    for (size_t at = 0; at < count; at++) {
      TRY(take_turn(run, &contenders[order[at]], &units[order[at]], &units[order[at]].samples[round]));
    }
  }
  for (size_t at = 0; at < count; at++) {
    double *samples = units[at].samples;
    qsort(samples, ROUNDS, sizeof *samples, compare_doubles);
    contenders[at].median_us = samples[ROUNDS / 2];
    contenders[at].spread = (samples[ROUNDS - 1 - ROUNDS / 4] - samples[ROUNDS / 4]) / samples[ROUNDS / 2];
  }
  return THIN_OK;
}

thin_status time_contenders(const bench *run, contender *contenders, size_t count) {
  if (count == 0) return THIN_OK;
  turn *units = calloc(count, sizeof *units);
  size_t *order = calloc(count, sizeof *order);
  thin_status status = units && order ? take_all_turns(run, contenders, units, order, count)
                                      : FAIL(THIN_OUT_OF_MEMORY, "out of memory");
  for (size_t at = 0; units && at < count; at++) {
    if (units[at].graph) gpu.cuGraphExecDestroy(units[at].graph);
  }
  free(order);
  free(units);
  return status;
}
