// Moving and counting the bits of a register: prmt, popc and ffs.
#pragma once

#include "cuda/ptx/types.cuh"

// Nibble i of `selector`, from 0 to 7, says which byte of high:low becomes byte i. Its high half is ignored.
DEVICE uint32_t byte_permute(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selector));
  return picked;
}

// Bytes 2 * PAIR and the next, each sign-extended to 16 bits.
template <int PAIR>
DEVICE uint32_t extend_signs(uint32_t bytes) {
  uint32_t pair;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(bytes), "n"(0x9180 + 0x2222 * PAIR));
  return pair;
}

// `bits` is not zero.
DEVICE int lowest_bit(uint32_t bits) { return __ffs(bits) - 1; }

DEVICE int popcount(uint32_t bits) { return __popc(bits); }
