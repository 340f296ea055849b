// An asynchronous copy that may precede wait_for_previous_kernel.
#pragma once

#include "cuda/ptx/memory.cuh"

// As copy_async, for packed weights.
DEVICE void copy_weights_async(shared_address to, const void *from) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}
