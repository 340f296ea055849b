#pragma once

#include "cuda/ptx/memory.cuh"

inline void increment_shared(shared_address counter) {
  store_shared(counter, load_shared<uint32_t>(counter) + 1);
}
