// Types that the PTX wrappers and their CPU twins share.
#pragma once

#include "core/common.h"

#ifdef __CUDACC__
#define DEVICE __device__ __forceinline__
#define KEEP_ROLLED _Pragma("unroll 1")
#else
#define DEVICE inline
#define KEEP_ROLLED
#endif

// Tags for the 16-bit number types. Values travel as raw bits, usually two to a register.
struct f16 {};
struct bf16 {};

#define FOR_16_BIT(EACH, ...) EACH(f16, __VA_ARGS__) EACH(bf16, __VA_ARGS__)

template <class T>
constexpr bool is_bf16 = false;
template <>
inline constexpr bool is_bf16<bf16> = true;

// Adjacent elements that one instruction moves.
template <class Element, int COUNT>
struct alignas(sizeof(Element) * COUNT) packet {
  Element at[COUNT];
};

template <class Acc>
DEVICE void accumulate(packet<Acc, 4> &total, const packet<Acc, 4> &part) {
  UNROLL for (int at = 0; at < 4; at++) total.at[at] += part.at[at];
}

// A byte address in this block's shared memory or, from in_block(), in another block's.
using shared_address = uint32_t;

constexpr int WARP = 32, WARPGROUP = 128;

// In a tile of 128-byte rows with the 128-byte swizzle, the offset of a row's 16-byte piece.
DEVICE uint32_t swizzled(int row, int piece) { return row * 128 + (piece ^ row % 8) * 16; }

// A wgmma operand of 8x8 core matrices, each 128 contiguous bytes.
DEVICE uint64_t core_matrix_descriptor(shared_address start, int bytes_along_k,
                                       int bytes_between_row_groups) {
  return (start & 0x3FFFF) >> 4 | uint64_t(bytes_along_k >> 4) << 16 |
         uint64_t(bytes_between_row_groups >> 4) << 32;
}

// A wgmma operand of 128-byte swizzled rows, in a tile that is aligned to 1024 bytes.
DEVICE uint64_t swizzled_descriptor(shared_address start) {
  return core_matrix_descriptor(start, 16, 1024) | uint64_t(1) << 62;
}

// The same operand, `bytes` further on.
DEVICE uint64_t advance_descriptor(uint64_t descriptor, int bytes) { return descriptor + (bytes >> 4); }
