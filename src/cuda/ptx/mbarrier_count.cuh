// Arriving at an mbarrier on behalf of several threads, which needs sm_90.
#pragma once

#include "cuda/ptx/types.cuh"

DEVICE void mbarrier_arrive_many(shared_address barrier, int count) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}
