// Loads that leave L1 alone.
#pragma once

#include "cuda/ptx/types.cuh"

// Sixteen bytes that are read once, and that no running kernel writes.
DEVICE packet<uint32_t, 4> load_streaming(const packet<uint32_t, 4> *from) {
  packet<uint32_t, 4> value;
  asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.at[0]), "=r"(value.at[1]), "=r"(value.at[2]), "=r"(value.at[3])
               : "l"(from));
  return value;
}

// Reads from L2. It may precede wait_for_previous_kernel, if whatever wrote the value is known to have ended.
DEVICE uint32_t load_settled(const uint32_t *from) {
  uint32_t word;
  asm volatile("ld.global.cg.b32 %0, [%1];" : "=r"(word) : "l"(from));
  return word;
}

DEVICE packet<uint32_t, 4> load_settled(const packet<uint32_t, 4> *from) {
  packet<uint32_t, 4> value;
  asm volatile("ld.global.cg.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.at[0]), "=r"(value.at[1]), "=r"(value.at[2]), "=r"(value.at[3])
               : "l"(from));
  return value;
}
