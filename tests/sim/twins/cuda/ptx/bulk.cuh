#pragma once

#include "cuda/ptx/memory.cuh"

using sim::barrier_init;
using sim::barrier_wait;
using sim::publish_shared_writes;
using sim::tensor_store;

inline void publish_barriers() { sim::require_sm90("fence.mbarrier_init"); }
inline void barrier_arrive_remote(shared_address barrier) { sim::barrier_arrive(barrier, 0); }
inline void barrier_arrive_expecting(shared_address barrier, int bytes) {
  sim::barrier_arrive(barrier, bytes);
}
inline void barrier_arrive(shared_address barrier) { sim::barrier_arrive(barrier, 0); }
inline void prefetch_map(const tensor_map *) { sim::require_sm90("prefetch.tensormap"); }

inline void bulk_load(shared_address to, const void *from, int bytes, shared_address barrier) {
  sim::bulk_load(to, from, bytes, barrier);
}

inline void prefetch_to_l2(const void *from, int bytes) {
  sim::require_sm90("cp.async.bulk.prefetch");
  if (bytes % 16 != 0) sim::fail("a prefetch of %d bytes is not a multiple of 16", bytes);
  sim::check_global(from, bytes, 16, sim::access::early_read);
}

inline void tensor_load(shared_address to, const tensor_map *map, int row, int column,
                        shared_address barrier) {
  sim::tensor_load(to, map, row, column, barrier, 0);
}

inline void tensor_multicast(shared_address to, const tensor_map *map, int row, int column,
                             shared_address barrier, uint16_t blocks) {
  sim::tensor_load(to, map, row, column, barrier, blocks);
}

template <int PENDING>
void wait_for_store_reads() {
  sim::wait_for_store_reads(PENDING);
}
