#pragma once

#include "sim.h"

using sim::mbarrier_init;
using sim::mbarrier_wait;
inline void fence_mbarrier_init() { sim::require_sm90("fence.mbarrier_init"); }
inline void mbarrier_arrive(shared_address barrier) { sim::mbarrier_arrive(barrier, 0); }
inline void mbarrier_arrive_remote(shared_address barrier) { sim::mbarrier_arrive(barrier, 0); }

inline void mbarrier_arrive_expect_tx(shared_address barrier, int bytes) {
  sim::mbarrier_arrive(barrier, bytes);
}

inline void mbarrier_arrive_many(shared_address barrier, int count) {
  while (count-- > 0) mbarrier_arrive(barrier);
}

inline void store_async(shared_address to, packet<uint32_t, 4> value, shared_address barrier) {
  sim::store_async(to, &value, barrier);
}
