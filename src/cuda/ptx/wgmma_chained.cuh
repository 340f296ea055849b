// Dense wgmmas for chains of products, where one's result is the next one's first operand. N is 64 or 128.
#pragma once

#include "cuda/ptx/wgmma.cuh"

#define CHAINED_4(use, at) use(sums[at]), use(sums[(at) + 1]), use(sums[(at) + 2]), use(sums[(at) + 3])
#define CHAINED_16(use, at) \
  CHAINED_4(use, at), CHAINED_4(use, (at) + 4), CHAINED_4(use, (at) + 8), CHAINED_4(use, (at) + 12)
#define CHAINED_N64(use) CHAINED_16(use, 0), CHAINED_16(use, 16)
#define CHAINED_N128(use) CHAINED_N64(use), CHAINED_16(use, 32), CHAINED_16(use, 48)

#define WGMMA_CHAINED(N, use, operands, ...)                                                            \
  if constexpr (is_bf16<T>) {                                                                           \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" NAMES_N##N "}, " operands \
                 : CHAINED_N##N(use)                                                                    \
                 : __VA_ARGS__);                                                                        \
  } else {                                                                                              \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.f16.f16 {" NAMES_N##N "}, " operands   \
                 : CHAINED_N##N(use)                                                                    \
                 : __VA_ARGS__);                                                                        \
  }

// wgmma_from_registers<T, B_TRANSPOSED, OVERWRITES>(sums, a, b) takes each warp's rows of `a` as mma does.
// They must stay untouched until the product has been waited for. OVERWRITES starts the sums from zero.
#define DEFINE_WGMMA_FROM_REGISTERS(N, operands, transposed)                                         \
  template <class T, bool B_TRANSPOSED, bool OVERWRITES = false>                                     \
  DEVICE void wgmma_from_registers(float(&sums)[N / 2], const uint32_t(&a)[4], uint64_t b) {         \
    if constexpr (OVERWRITES) {                                                                      \
      WGMMA_CHAINED(N, "=f", operands ", 0, 1, 1, " transposed ";", "r"(a[0]), "r"(a[1]), "r"(a[2]), \
                    "r"(a[3]), "l"(b), "n"(int(B_TRANSPOSED)))                                       \
    } else {                                                                                         \
      WGMMA_CHAINED(N, "+f", operands ", 1, 1, 1, " transposed ";", "r"(a[0]), "r"(a[1]), "r"(a[2]), \
                    "r"(a[3]), "l"(b), "n"(int(B_TRANSPOSED)))                                       \
    }                                                                                                \
  }

DEFINE_WGMMA_FROM_REGISTERS(64, "{%32, %33, %34, %35}, %36", "%37")
DEFINE_WGMMA_FROM_REGISTERS(128, "{%64, %65, %66, %67}, %68", "%69")

// As wgmma, starting the sums from zero.
template <class T>
DEVICE void wgmma_overwriting(float (&sums)[32], uint64_t a, uint64_t b) {
  WGMMA_CHAINED(64, "=f", "%32, %33, 0, 1, 1, 0, 0;", "l"(a), "l"(b))
}

// As pin_sums, for operands.
template <int COUNT>
DEVICE void pin_operands(uint32_t (&a)[COUNT][4]) {
  UNROLL for (int at = 0; at < 4 * COUNT; at++) asm volatile("" : "+r"(a[at / 4][at % 4])::"memory");
}
