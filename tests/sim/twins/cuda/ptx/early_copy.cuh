#pragma once

#include "cuda/ptx/memory.cuh"

inline void copy_weights_async(shared_address to, const void *from) {
  sim::copy_async(to, from, true, sim::access::early_read);
}
