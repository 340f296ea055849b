#pragma once

#include "sim.h"

using sim::fence_proxy_async;
using sim::tma_load_bytes;
using sim::tma_store;

inline void tma_stream_bytes(shared_address to, const void *from, int bytes, shared_address barrier) {
  tma_load_bytes(to, from, bytes, barrier);
}

inline void tma_prefetch_bytes(const void *from, int bytes) {
  sim::require_sm90("cp.async.bulk.prefetch");
  if (bytes % 16 != 0) sim::fail("a prefetch of %d bytes is not a multiple of 16", bytes);
  sim::check_global(from, bytes, 16, sim::access::early_read);
}

inline void prefetch_tensor_map(const tensor_map *) { sim::require_sm90("prefetch.tensormap"); }

inline void tma_load(shared_address to, const tensor_map *map, int row, int column, shared_address barrier) {
  sim::tma_load(to, map, row, column, barrier, 0);
}

inline void tma_multicast(shared_address to, const tensor_map *map, int row, int column,
                          shared_address barrier, uint16_t blocks) {
  sim::tma_load(to, map, row, column, barrier, blocks);
}

inline void tma_load_4d(shared_address to, const tensor_map *map, int batch, int plane, int row, int column,
                        shared_address barrier) {
  const tensor_map matrix = sim::matrix_of_stack(map, batch, plane);
  tma_load(to, &matrix, row, column, barrier);
}

inline void tma_multicast_4d(shared_address to, const tensor_map *map, int batch, int plane, int row,
                             int column, shared_address barrier, uint16_t blocks) {
  const tensor_map matrix = sim::matrix_of_stack(map, batch, plane);
  tma_multicast(to, &matrix, row, column, barrier, blocks);
}

inline void tma_store_4d(const tensor_map *map, int batch, int plane, int row, int column,
                         shared_address from) {
  const tensor_map matrix = sim::matrix_of_stack(map, batch, plane);
  tma_store(&matrix, row, column, from);
}

template <int PENDING>
void tma_store_wait() {
  sim::tma_store_wait(PENDING);
}
