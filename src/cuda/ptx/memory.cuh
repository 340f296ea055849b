// A thread's own loads and stores: ld, st, atom and mapa. All shared memory is dynamic.
#pragma once

#include "cuda/ptx/types.cuh"

template <class Value>
DEVICE Value load_global(const Value *from) {
  return *from;
}

template <class Value>
DEVICE void store_global(Value *to, Value value) {
  *to = value;
}

// Only for packed weights, which no overlapping kernel can write. It may precede wait_for_previous_kernel.
DEVICE uint32_t load_weight(const uint32_t *from) {
  uint32_t word;
  asm volatile("ld.global.nc.L1::no_allocate.L2::256B.b32 %0, [%1];" : "=r"(word) : "l"(from));
  return word;
}

// Reads from L2. It may precede wait_for_previous_kernel, if whatever wrote the value is known to have ended.
DEVICE uint32_t load_early(const uint32_t *from) {
  uint32_t word;
  asm volatile("ld.global.cg.b32 %0, [%1];" : "=r"(word) : "l"(from));
  return word;
}

DEVICE packet<uint32_t, 4> load_early(const packet<uint32_t, 4> *from) {
  packet<uint32_t, 4> value;
  asm volatile("ld.global.cg.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.at[0]), "=r"(value.at[1]), "=r"(value.at[2]), "=r"(value.at[3])
               : "l"(from));
  return value;
}

// As load_early, for a row that is read once from end to end. It cannot be ld.global.nc, which may keep a
// value that the previous kernel was still to write.
DEVICE packet<uint32_t, 4> load_streaming(const packet<uint32_t, 4> *from) {
  packet<uint32_t, 4> value;
  asm volatile("ld.global.cg.L2::256B.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.at[0]), "=r"(value.at[1]), "=r"(value.at[2]), "=r"(value.at[3])
               : "l"(from));
  return value;
}

// Aligned to 1024 bytes.
DEVICE shared_address shared_base() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  return (shared_address)__cvta_generic_to_shared(dynamic_shared);
}

template <class Value>
DEVICE Value load_shared(shared_address from) {
  return *(const Value *)__cvta_shared_to_generic(from);
}

template <class Value>
DEVICE void store_shared(shared_address to, Value value) {
  *(Value *)__cvta_shared_to_generic(to) = value;
}

// The same place in the shared memory of another block of the cluster. This and load_cluster need sm_90.
DEVICE shared_address in_block(shared_address local, int rank) {
  shared_address remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(local), "r"(rank));
  return remote;
}

DEVICE packet<float, 4> load_cluster(shared_address from) {
  packet<float, 4> value;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(value.at[0]), "=f"(value.at[1]), "=f"(value.at[2]), "=f"(value.at[3])
               : "r"(from));
  return value;
}

DEVICE void atomic_min(uint64_t *at, uint64_t value) { atomicMin((unsigned long long *)at, value); }

// Adds one to a counter in global memory, and gives what it held.
DEVICE int atomic_increment(int *counter) { return atomicAdd(counter, 1); }

DEVICE void atomic_increment_shared(shared_address counter) {
  atomicAdd((unsigned *)__cvta_shared_to_generic(counter), 1U);
}

DEVICE void atomic_or_shared(shared_address word, uint32_t bits) {
  atomicOr((unsigned *)__cvta_shared_to_generic(word), bits);
}
