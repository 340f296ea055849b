// Loads and stores that a thread makes itself, and sm_80's asynchronous copies.
#pragma once

#include "cuda/ptx/thread.cuh"

// ---- Global memory ----

template <class Value>
DEVICE Value load_global(const Value *from) {
  return *from;
}

template <class Value>
DEVICE void store_global(Value *to, Value value) {
  *to = value;
}

// For weights that are read once. They bypass L1, and may be read before wait_for_previous_kernel.
DEVICE uint32_t load_weight(const uint32_t *from) {
  uint32_t word;
  asm volatile("ld.global.nc.L1::no_allocate.L2::256B.b32 %0, [%1];" : "=r"(word) : "l"(from));
  return word;
}

DEVICE void atomic_min(uint64_t *at, uint64_t value) { atomicMin((unsigned long long *)at, value); }

// ---- Shared memory, all of it dynamic ----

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

// Four 8x8 matrices of 16-bit elements. Lane 8i + r gives the address of row r of matrix i; lane 4g + t
// receives elements 2t and 2t + 1 of row g.
DEVICE void load_matrices(uint32_t (&to)[4], shared_address row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

// Copies 16 bytes, or writes 16 zero bytes and reads nothing.
DEVICE void copy_async(shared_address to, const void *from, bool real = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(real ? 16 : 0)
               : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's committed groups are unfinished.
template <int PENDING>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// ---- The rest needs sm_90 ----

// The inverse of load_matrices, with each matrix transposed.
DEVICE void store_matrices_transposed(shared_address row, const uint32_t (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

// The same place in the shared memory of another block of the cluster.
DEVICE shared_address in_block(shared_address local, int rank) {
  shared_address remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(local), "r"(rank));
  return remote;
}

// Gives zeros, and reads nothing, unless `real`.
DEVICE packet<float, 4> load_cluster(shared_address from, bool real = true) {
  packet<float, 4> value = {};
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4]; }"
               : "+f"(value.at[0]), "+f"(value.at[1]), "+f"(value.at[2]), "+f"(value.at[3])
               : "r"(from), "r"(int(real)));
  return value;
}
