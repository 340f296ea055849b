// A warpgroup's asynchronous tensor-core products: sums (64 x N) += a (64 x K) * transpose(b (N x K)), with a
// and b in shared memory. Warp w has rows 16w to 16w + 15, and sums[4j] to sums[4j + 3] are columns 8j to 8j
// + 7, laid out as for mma.
#pragma once

#include "cuda/ptx/wgmma_operands.cuh"
#include "cuda/ptx/types.cuh"

// Precedes each batch of products.
DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most PENDING committed batches are unfinished.
template <int PENDING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving ordinary uses of the sums across wgmma_begin or wgmma_wait.
template <int COUNT>
DEVICE void pin_sums(float (&sums)[COUNT]) {
  UNROLL for (int at = 0; at < COUNT; at++) asm volatile("" : "+f"(sums[at])::"memory");
}

// wgmma<T>(sums, a, b) has K = 16.
//
// wgmma_sparse<T, SELECTOR>(sums, a, b, positions) has K = 32, with only the kept values in a. `positions` is
// as for mma_sparse, and must stay untouched until the product has been waited for.
#define WGMMA_DENSE(N, type, descriptors)                                                      \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." type "." type " {" NAMES_N##N \
               "}, " descriptors ", 1, 1, 1, 0, 0;"                                            \
               : SUMS_N##N                                                                     \
               : "l"(a), "l"(b))

#define WGMMA_SPARSE(N, type, descriptors, metadata)                                              \
  asm volatile("wgmma.mma_async.sp.sync.aligned.m64n" #N "k32.f32." type "." type " {" NAMES_N##N \
               "}, " descriptors ", " metadata ", 1, 1, 1, 0, 0;"                                 \
               : SUMS_N##N                                                                        \
               : "l"(a), "l"(b), "r"(positions), "n"(SELECTOR))

#define DEFINE_WGMMA(N, descriptors, metadata)                                                       \
  template <class T>                                                                                 \
  DEVICE void wgmma(float(&sums)[N / 2], uint64_t a, uint64_t b) {                                   \
    if constexpr (is_bf16<T>) {                                                                      \
      WGMMA_DENSE(N, "bf16", descriptors);                                                           \
    } else {                                                                                         \
      WGMMA_DENSE(N, "f16", descriptors);                                                            \
    }                                                                                                \
  }                                                                                                  \
  template <class T, int SELECTOR>                                                                   \
  DEVICE void wgmma_sparse(float(&sums)[N / 2], uint64_t a, uint64_t b, const uint32_t &positions) { \
    if constexpr (is_bf16<T>) {                                                                      \
      WGMMA_SPARSE(N, "bf16", descriptors, metadata);                                                \
    } else {                                                                                         \
      WGMMA_SPARSE(N, "f16", descriptors, metadata);                                                 \
    }                                                                                                \
  }

FOR_EACH_WGMMA_WIDTH(DEFINE_WGMMA)
