// A warp's tensor-core products, mma and mma.sp: acc (16 x 8) += a (16 x K) * b (K x 8).
//
// Below, lane = 4g + t. acc[i] is row g + 8 * (i / 2), column 2t + i % 2. b[i] is column g, at k = 8i + 2t
// and the next.
#pragma once

#include "cuda/ptx/types.cuh"

// K = 16. a[i] is row g + 8 * (i % 2), at k = 8 * (i / 2) + 2t and the next.
template <class T>
DEVICE void mma(float (&acc)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
#define MMA(type)                                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (is_bf16<T>) {
    MMA("bf16");
  } else {
    MMA("f16");
  }
#undef MMA
}

// K = 32, with a 2:4. a[i] holds the two kept values of row g + 8 * (i % 2), group t + 4 * (i / 2).
//
// `metadata` is read from the lanes where t / 2 is SELECTOR. Its low half is for row g and its high half for
// row g + 8, a nibble for each of the groups from 4 * (t % 2). A nibble holds two rising 2-bit indices.
template <class T, int SELECTOR>
DEVICE void mma_sparse(float (&acc)[4], const uint32_t (&a)[4], const uint32_t (&b)[4], uint32_t metadata) {
#define MMA(type)                                                                                \
  asm("mma.sp::ordered_metadata.sync.aligned.m16n8k32.row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;" \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])                                   \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]),  \
        "r"(metadata), "n"(SELECTOR))
  if constexpr (is_bf16<T>) {
    MMA("bf16");
  } else {
    MMA("f16");
  }
#undef MMA
}

// As mma_sparse with K = 64, and two int8 numbers wherever it has a 16-bit one. Every lane's `metadata` is
// read: it is for row g + 8 * (t % 2), with a nibble for each of the groups from 8 * (t / 2).
DEVICE void mma_sparse_8_bit(int32_t (&acc)[4], const uint32_t (&a)[4], const uint32_t (&b)[4],
                             uint32_t metadata) {
  asm("mma.sp::ordered_metadata.sync.aligned.m16n8k64.row.col.s32.s8.s8.s32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, 0;"
      : "+r"(acc[0]), "+r"(acc[1]), "+r"(acc[2]), "+r"(acc[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]),
        "r"(metadata));
}
