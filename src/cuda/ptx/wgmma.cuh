// A warpgroup's asynchronous tensor-core products, which need sm_90:
//
//     acc (64 x N) += a (64 x K) * transpose(b (N x K))
//
// Warp w has rows 16w to 16w + 15, and acc[4j] to acc[4j + 3] are columns 8j to 8j + 7, laid out as for mma.
// b is a descriptor of shared memory. So is a, except in the `_rs` forms, which take each warp's rows in
// registers as mma does. Registers that a product reads must stay untouched until it has been waited for.
#pragma once

#include "cuda/ptx/types.cuh"
#include "cuda/ptx/wgmma_operands.cuh"

// Precedes each batch of products.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most PENDING committed batches are unfinished.
template <int PENDING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving ordinary uses of these registers across wgmma_fence or wgmma_wait.
template <int COUNT>
DEVICE void pin_registers(float (&values)[COUNT]) {
  UNROLL for (int at = 0; at < COUNT; at++) asm volatile("" : "+f"(values[at])::"memory");
}

template <class Word, int COUNT>
DEVICE void pin_registers(Word (&words)[COUNT]) {
  UNROLL for (int at = 0; at < COUNT; at++) asm volatile("" : "+r"(words[at])::"memory");
}

template <int COUNT>
DEVICE void pin_registers(uint32_t (&a)[COUNT][4]) {
  UNROLL for (int at = 0; at < 4 * COUNT; at++) asm volatile("" : "+r"(a[at / 4][at % 4])::"memory");
}

#define WGMMA(sparse, N, K, types, as, operands, ...)                                            \
  asm volatile("wgmma.mma_async" sparse ".sync.aligned.m64n" #N "k" #K "." types " {" NAMES_N##N \
               "}, " operands ";"                                                                \
               : ACC_N##N(as)                                                                    \
               : __VA_ARGS__)

#define WGMMA_16_BIT(sparse, N, K, ...)                \
  if constexpr (is_bf16<T>) {                          \
    WGMMA(sparse, N, K, "f32.bf16.bf16", __VA_ARGS__); \
  } else {                                             \
    WGMMA(sparse, N, K, "f32.f16.f16", __VA_ARGS__);   \
  }

// One of those two, by the caller's OVERWRITES. `before` and `after` surround the operand that says so.
#define UNWRAPPED(...) __VA_ARGS__
#define EXPANDED(macro, ...) macro(__VA_ARGS__)
#define ADD_OR_OVERWRITE(macro, kind, before, after, shape, ...)                 \
  if constexpr (OVERWRITES) {                                                    \
    EXPANDED(macro, UNWRAPPED shape, "=" kind, before ", 0" after, __VA_ARGS__); \
  } else {                                                                       \
    EXPANDED(macro, UNWRAPPED shape, "+" kind, before ", 1" after, __VA_ARGS__); \
  }

#define A_IN_REGISTERS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])

// wgmma has K = 16. A transposed operand lies with M or N contiguous, and not K.
//
// wgmma_sparse has K = 32, with only the kept values in a, and `metadata` as for mma_sparse.
//
// wgmma_sparse_8_bit has K = 64, and `metadata` as for mma_sparse_8_bit. Its operands are int8 if the
// accumulators are int32_t, and fp8 if they are float. With fp8 it keeps only 14 bits of each.
//
// OVERWRITES starts the accumulators from zero.
// clang-format off
#define DEFINE_WGMMA(N, descriptors, rest)                                                                 \
  template <class T, bool A_TRANSPOSED = false, bool B_TRANSPOSED = false>                                 \
  DEVICE void wgmma(float(&acc)[N / 2], uint64_t a, uint64_t b) {                                          \
    WGMMA_16_BIT("", N, 16, "+f", descriptors ", 1, 1, 1, " rest, "l"(a), "l"(b), "n"(int(A_TRANSPOSED)),  \
                 "n"(int(B_TRANSPOSED)))                                                                   \
  }                                                                                                        \
  template <class T, int SELECTOR, bool OVERWRITES = false>                                                \
  DEVICE void wgmma_sparse(float(&acc)[N / 2], uint64_t a, uint64_t b, const uint32_t &metadata) {         \
    ADD_OR_OVERWRITE(WGMMA_16_BIT, "f", descriptors ", " rest, ", 1, 1, 0, 0", (".sp", N, 32), "l"(a),     \
                     "l"(b), "r"(metadata), "n"(SELECTOR))                                                 \
  }                                                                                                        \
  template <bool OVERWRITES = false>                                                                       \
  DEVICE void wgmma_sparse_8_bit(float(&acc)[N / 2], uint64_t a, uint64_t b, const uint32_t &metadata) {   \
    ADD_OR_OVERWRITE(WGMMA, "f", descriptors ", " rest, ", 1, 1", (".sp", N, 64, "f32.e4m3.e4m3"), "l"(a), \
                     "l"(b), "r"(metadata), "n"(0))                                                        \
  }                                                                                                        \
  template <bool OVERWRITES = false>                                                                       \
  DEVICE void wgmma_sparse_8_bit(int32_t(&acc)[N / 2], uint64_t a, uint64_t b, const uint32_t &metadata) { \
    ADD_OR_OVERWRITE(WGMMA, "r", descriptors ", " rest, "", (".sp", N, 64, "s32.s8.s8"), "l"(a), "l"(b),   \
                     "r"(metadata), "n"(0))                                                                \
  }

FOR_EACH_WGMMA_WIDTH(DEFINE_WGMMA)

// As wgmma, starting the accumulators from zero.
template <class T>
DEVICE void wgmma_overwriting(float (&acc)[32], uint64_t a, uint64_t b) {
  WGMMA_16_BIT("", 64, 16, "=f", "%32, %33, 0, 1, 1, 0, 0", "l"(a), "l"(b))
}

// OVERWRITES starts the accumulators from zero.
#define DEFINE_WGMMA_RS(N, operands, transposed)                                               \
  template <class T, bool B_TRANSPOSED, bool OVERWRITES = false>                               \
  DEVICE void wgmma_rs(float(&acc)[N / 2], const uint32_t(&a)[4], uint64_t b) {                \
    if constexpr (OVERWRITES) {                                                                \
      WGMMA_16_BIT("", N, 16, "=f", operands ", 0, 1, 1, " transposed, A_IN_REGISTERS, "l"(b), \
                   "n"(int(B_TRANSPOSED)))                                                     \
    } else {                                                                                   \
      WGMMA_16_BIT("", N, 16, "+f", operands ", 1, 1, 1, " transposed, A_IN_REGISTERS, "l"(b), \
                   "n"(int(B_TRANSPOSED)))                                                     \
    }                                                                                          \
  }

DEFINE_WGMMA_RS(64, "{%32, %33, %34, %35}, %36", "%37")
DEFINE_WGMMA_RS(128, "{%64, %65, %66, %67}, %68", "%69")

#define DEFINE_WGMMA_SPARSE_RS(N, operands)                                                      \
  template <class T, int SELECTOR, bool OVERWRITES = false>                                      \
  DEVICE void wgmma_sparse_rs(float(&acc)[N / 2], const uint32_t(&a)[4], uint64_t b,             \
                              const uint32_t &metadata) {                                        \
    ADD_OR_OVERWRITE(WGMMA_16_BIT, "f", operands, ", 1, 1, 0", (".sp", N, 32), A_IN_REGISTERS,   \
                     "l"(b), "r"(metadata), "n"(SELECTOR))                                       \
  }

DEFINE_WGMMA_SPARSE_RS(16, "{%8, %9, %10, %11}, %12, %13, %14")
DEFINE_WGMMA_SPARSE_RS(32, "{%16, %17, %18, %19}, %20, %21, %22")
DEFINE_WGMMA_SPARSE_RS(48, "{%24, %25, %26, %27}, %28, %29, %30")
DEFINE_WGMMA_SPARSE_RS(64, "{%32, %33, %34, %35}, %36, %37, %38")
DEFINE_WGMMA_SPARSE_RS(80, "{%40, %41, %42, %43}, %44, %45, %46")
DEFINE_WGMMA_SPARSE_RS(96, "{%48, %49, %50, %51}, %52, %53, %54")
DEFINE_WGMMA_SPARSE_RS(112, "{%56, %57, %58, %59}, %60, %61, %62")
DEFINE_WGMMA_SPARSE_RS(128, "{%64, %65, %66, %67}, %68, %69, %70")
DEFINE_WGMMA_SPARSE_RS(144, "{%72, %73, %74, %75}, %76, %77, %78")
DEFINE_WGMMA_SPARSE_RS(160, "{%80, %81, %82, %83}, %84, %85, %86")
DEFINE_WGMMA_SPARSE_RS(176, "{%88, %89, %90, %91}, %92, %93, %94")
DEFINE_WGMMA_SPARSE_RS(192, "{%96, %97, %98, %99}, %100, %101, %102")
DEFINE_WGMMA_SPARSE_RS(208, "{%104, %105, %106, %107}, %108, %109, %110")
DEFINE_WGMMA_SPARSE_RS(224, "{%112, %113, %114, %115}, %116, %117, %118")
DEFINE_WGMMA_SPARSE_RS(240, "{%120, %121, %122, %123}, %124, %125, %126")
DEFINE_WGMMA_SPARSE_RS(256, "{%128, %129, %130, %131}, %132, %133, %134")
    // clang-format on
