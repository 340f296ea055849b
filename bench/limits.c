/* The hardware's limits: a GPU's from its specification, a CPU's by measurement. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "bench.h"
#include "cpu/cpu.h"
#include "cuda/host/device.h"
#include "peak.h"

/* The largest cache that this core reaches. sysconf would give the whole package's. */
static size_t last_level_cache_bytes(void) {
  size_t largest = 0;
  for (int index = 0; index < 8; index++) {
    char path[80], text[32];
    snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu0/cache/index%d/size", index);
    FILE *file = fopen(path, "r");
    if (!file) break;
    if (fgets(text, sizeof text, file))
      largest = (size_t)larger((int64_t)largest, strtol(text, NULL, 10) * 1024);
    fclose(file);
  }
  return largest ? largest : 64 << 20;
}

static double pieces_per_us(const bench *run, thin_task task, int64_t pieces, void *argument) {
  double best = 0;
  for (int attempt = 0; attempt < 5; attempt++) {
    double start = clock_us();
    cpu_parallel_for(run->context, pieces, INFINITY, task, argument);
    best = fmax(best, (double)pieces / (clock_us() - start));
  }
  return best;
}

static thin_status measure_cpu(bench *run) {
  const peak_loops *const variants[] = {VECTOR_VARIANTS(peak)}, *const *loops = variants;
  while (!context_runs(run->context, (*loops)->target)) loops++;
  run->cache_bytes =
      last_level_cache_bytes() * (size_t)divide_up(run->threads, 16); /* big chips have several */
  int64_t pieces = divide_up(4 * (int64_t)run->cache_bytes, PEAK_PIECE_BYTES);
  void *data;
  TRY(case_allocate(run, (size_t)pieces * PEAK_PIECE_BYTES, &data));
  TRY(device_fill(run->context, data, 0x3C, (size_t)pieces * PEAK_PIECE_BYTES));
  run->bytes_per_us = PEAK_PIECE_BYTES * pieces_per_us(run, (*loops)->read, pieces, data);
  run->multiply_adds_per_us =
      PEAK_PIECE_MULTIPLY_ADDS * pieces_per_us(run, (*loops)->multiply, 64L * run->threads, NULL);
  case_release(run);
  return THIN_OK;
}

thin_status find_limits(bench *run) {
  const cuda_device *gpu = run->context->cuda;
  if (!gpu) return measure_cpu(run);
  /* 16-bit multiply-adds an SM does in a cycle, with fp32 sums. A sparse product does as many, on kept
   * weights. */
  int per_cycle = gpu->major == 9 ? 2048 : 512;
  if (gpu->major == 8 && gpu->minor == 0) per_cycle = 1024;
  if (gpu->major == 10) per_cycle = 4096;
  run->cache_bytes = (size_t)gpu->l2_bytes;
  run->bytes_per_us = gpu->bytes_per_us;
  run->multiply_adds_per_us = gpu->cycles_per_us * gpu->sm_count * per_cycle;
  return THIN_OK;
}
