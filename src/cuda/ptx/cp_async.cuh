// A thread's asynchronous copies from global to shared memory: cp.async.
#pragma once

#include "cuda/ptx/types.cuh"

// Copies 16 bytes, or writes 16 zero bytes and reads nothing.
DEVICE void cp_async(shared_address to, const void *from, bool real = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(real ? 16 : 0)
               : "memory");
}

// As cp_async, for packed weights.
DEVICE void cp_async_early(shared_address to, const void *from) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's committed groups are unfinished.
template <int PENDING>
DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
