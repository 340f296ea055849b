/* The CPU as a device. */
#pragma once

#include "core/context.h"

/* A file named simd_*.c is compiled once for each instruction set, and names what it exports with
 * VECTOR_NAME(name). This lists the variants of such a name, widest first. */
#ifdef __x86_64__
#define VECTOR_VARIANTS(name) name##_avx512, name##_avx2, name##_plain
#define DECLARE_VECTOR_KERNELS(name) extern const kernel name##_avx512[], name##_avx2[], name##_plain[]
#else
#define VECTOR_VARIANTS(name) name##_plain
#define DECLARE_VECTOR_KERNELS(name) extern const kernel name##_plain[]
#endif

enum { CPU_CYCLES_PER_US = 3000 }; /* for cost models, which only compare one CPU's kernels */

thin_status cpu_open(thin_context *context, const thin_context_options *options);
void cpu_close(thin_context *context);

/* How many cores this process may run on. */
int cpu_usable_cores(void);

/* Runs `task` over 0 to `count`. `work` is roughly the number of scalar operations in all: a small job stays
 * on the calling thread. Results must not depend on how the range is cut. */
void cpu_parallel_for(const thin_context *context, int64_t count, double work, thin_task task,
                      void *argument);

/* The same for items that differ in length. Each thread takes the next when it is free, so put the longest
 * first. */
void cpu_deal_items(const thin_context *context, int64_t count, double work,
                    void (*run)(const void *argument, int64_t item), const void *argument);
