// Conversions and sparse tensor-core products for 8-bit numbers. Below, lane = 4g + t.
//
// A product's sums say its operands' type: int32_t for int8, and float for fp8.
#pragma once

#include "cuda/ptx/wgmma_operands.cuh"
#include "cuda/ptx/types.cuh"

// Bytes 2 * PAIR and the next, each sign-extended to 16 bits.
template <int PAIR>
DEVICE uint32_t extend_signs(uint32_t bytes) {
  uint32_t pair;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(bytes), "n"(0x9180 + 0x2222 * PAIR));
  return pair;
}

// a * b + c for both 16-bit numbers of a pair, subnormal ones included.
template <class T>
DEVICE uint32_t multiply_add_pair(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (is_bf16<T>) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

// These two round to nearest even, with the first value in the low byte. The values must be in range.
DEVICE uint32_t round_to_int8(const float (&values)[4]) {
  uint32_t words[4];  // adding 1.5 * 2^23 leaves the whole number in the low bits, faster than a conversion
  UNROLL for (int at = 0; at < 4; at++) words[at] = __float_as_uint(__fadd_rn(values[at], 0x1.8p23F));
  return __byte_perm(__byte_perm(words[0], words[1], 0x40), __byte_perm(words[2], words[3], 0x40), 0x5410);
}

// Needs sm_90.
DEVICE uint32_t round_to_e4m3(const float (&values)[4]) {
  uint32_t word;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, "
      "%3;"
      " mov.b32 %0, {low, high}; }"
      : "=r"(word)
      : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
  return word;
}

// As mma_sparse with K = 64, and two int8 numbers wherever it has a 16-bit one. Every lane's `positions` is
// read: it is for row g + 8 * (t % 2), with a nibble for each of the groups from 8 * (t / 2).
DEVICE void mma_sparse_bytes(int32_t (&sums)[4], const uint32_t (&a)[4], const uint32_t (&b)[4],
                             uint32_t positions) {
  asm("mma.sp::ordered_metadata.sync.aligned.m16n8k64.row.col.s32.s8.s8.s32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, 0;"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]),
        "r"(positions));
}

// ---- The rest needs sm_90 ----

// As pin_sums, for whole-number sums and for operands in registers.
template <class Word, int COUNT>
DEVICE void pin_words(Word (&words)[COUNT]) {
  UNROLL for (int at = 0; at < COUNT; at++) asm volatile("" : "+r"(words[at])::"memory");
}

template <int COUNT>
DEVICE void pin_sums(int32_t (&sums)[COUNT]) {
  pin_words(sums);
}

// wgmma_sparse_held<T, SELECTOR>(sums, a, b, positions) is wgmma_sparse with a in registers, laid out as for
// mma_sparse. They too must stay untouched until the product has been waited for.
#define WGMMA_HELD(N, type, operands)                                                             \
  asm volatile("wgmma.mma_async.sp.sync.aligned.m64n" #N "k32.f32." type "." type " {" NAMES_N##N \
               "}, " operands ", 1, 1, 1, 0;"                                                     \
               : SUMS_N##N                                                                        \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(positions), "n"(SELECTOR))

#define DEFINE_WGMMA_HELD(N, operands)                                                  \
  template <class T, int SELECTOR>                                                      \
  DEVICE void wgmma_sparse_held(float(&sums)[N / 2], const uint32_t(&a)[4], uint64_t b, \
                                const uint32_t &positions) {                            \
    if constexpr (is_bf16<T>) {                                                         \
      WGMMA_HELD(N, "bf16", operands);                                                  \
    } else {                                                                            \
      WGMMA_HELD(N, "f16", operands);                                                   \
    }                                                                                   \
  }

DEFINE_WGMMA_HELD(16, "{%8, %9, %10, %11}, %12, %13, %14")
DEFINE_WGMMA_HELD(32, "{%16, %17, %18, %19}, %20, %21, %22")
DEFINE_WGMMA_HELD(64, "{%32, %33, %34, %35}, %36, %37, %38")
DEFINE_WGMMA_HELD(128, "{%64, %65, %66, %67}, %68, %69, %70")
DEFINE_WGMMA_HELD(192, "{%96, %97, %98, %99}, %100, %101, %102")
DEFINE_WGMMA_HELD(256, "{%128, %129, %130, %131}, %132, %133, %134")

// wgmma_sparse_bytes(sums, a, b, positions) has K = 64, with `positions` as for mma_sparse_bytes. With fp8,
// it keeps only about 14 bits of each running sum.
#define DEFINE_WGMMA_BYTES(Sum, types, scales, N, descriptors, metadata)                                 \
  DEVICE void wgmma_sparse_bytes(Sum(&sums)[N / 2], uint64_t a, uint64_t b, const uint32_t &positions) { \
    asm volatile("wgmma.mma_async.sp.sync.aligned.m64n" #N "k64." types " {" NAMES_N##N                  \
                 "}, " descriptors ", " metadata ", " scales ";"                                         \
                 : SUMS_N##N                                                                             \
                 : "l"(a), "l"(b), "r"(positions), "n"(0));                                              \
  }

#define DEFINE_WGMMA_E4M3(...) DEFINE_WGMMA_BYTES(float, "f32.e4m3.e4m3", "1, 1, 1", __VA_ARGS__)
FOR_EACH_WGMMA_WIDTH(DEFINE_WGMMA_E4M3)

// The same lists of sums, in integer registers.
#pragma push_macro("SUMS_4")
#undef SUMS_4
#define SUMS_4(at) "+r"(sums[at]), "+r"(sums[(at) + 1]), "+r"(sums[(at) + 2]), "+r"(sums[(at) + 3])
#define DEFINE_WGMMA_INT8(...) DEFINE_WGMMA_BYTES(int32_t, "s32.s8.s8", "1", __VA_ARGS__)
FOR_EACH_WGMMA_WIDTH(DEFINE_WGMMA_INT8)
#pragma pop_macro("SUMS_4")
