// Moving bytes between registers.
#pragma once

#include "cuda/ptx/types.cuh"

// Nibble i of `selector`, from 0 to 7, says which byte of high:low becomes byte i. Its high half is ignored.
DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selector));
  return picked;
}
