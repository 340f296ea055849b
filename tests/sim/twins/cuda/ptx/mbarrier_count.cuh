#pragma once

#include "cuda/ptx/mbarrier.cuh"

inline void mbarrier_arrive_many(shared_address barrier, int count) {
  while (count-- > 0) mbarrier_arrive(barrier);
}
