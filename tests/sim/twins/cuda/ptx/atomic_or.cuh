#pragma once

#include "cuda/ptx/memory.cuh"

inline void atomic_or_shared(shared_address word, uint32_t bits) {
  store_shared(word, load_shared<uint32_t>(word) | bits);
}
