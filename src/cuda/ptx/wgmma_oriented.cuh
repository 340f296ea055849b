// A dense wgmma whose operands may each lie transposed in shared memory: with M or N contiguous, and not K.
#pragma once

#include "cuda/ptx/wgmma.cuh"

#define WGMMA_ORIENTED(N, type, descriptors, flags)                                            \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." type "." type " {" NAMES_N##N \
               "}, " descriptors ", 1, 1, 1, " flags ";"                                       \
               : SUMS_N##N                                                                     \
               : "l"(a), "l"(b), "n"(int(A_TRANSPOSED)), "n"(int(B_TRANSPOSED)))

#define DEFINE_WGMMA_ORIENTED(N, descriptors, flags)                        \
  template <class T, bool A_TRANSPOSED, bool B_TRANSPOSED>                  \
  DEVICE void wgmma_oriented(float(&sums)[N / 2], uint64_t a, uint64_t b) { \
    if constexpr (is_bf16<T>) {                                             \
      WGMMA_ORIENTED(N, "bf16", descriptors, flags);                        \
    } else {                                                                \
      WGMMA_ORIENTED(N, "f16", descriptors, flags);                         \
    }                                                                       \
  }

FOR_EACH_WGMMA_WIDTH(DEFINE_WGMMA_ORIENTED)
