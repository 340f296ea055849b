// Counters in shared memory.
#pragma once

#include "cuda/ptx/types.cuh"

DEVICE void increment_shared(shared_address counter) {
  atomicAdd((unsigned *)__cvta_shared_to_generic(counter), 1U);
}
