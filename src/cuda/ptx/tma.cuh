// TMA, sm_90's engine for bulk copies: cp.async.bulk. A load reports its bytes to an mbarrier. A multicast
// writes, and reports, at the same addresses in each block of the cluster whose bit is set. The 4-D forms
// take a [batch, plane, row, column] tensor, as cuda_map_stack describes it.
#pragma once

#include "cuda/ptx/tensor_map.h"
#include "cuda/ptx/types.cuh"

// Addresses and sizes are multiples of 16. Like load_weight, these may precede wait_for_previous_kernel.
DEVICE void tma_load_bytes(shared_address to, const void *from, int bytes, shared_address barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

// As tma_load_bytes, for bytes that will not be read again soon. L2 evicts them first.
DEVICE void tma_stream_bytes(shared_address to, const void *from, int bytes, shared_address barrier) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;\n"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], policy; }" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

DEVICE void tma_prefetch_bytes(const void *from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

DEVICE void prefetch_tensor_map(const tensor_map *map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

DEVICE void tma_load(shared_address to, const tensor_map *map, int row, int column, shared_address barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], "
      "[%4];" ::"r"(to),
      "l"(map), "r"(column), "r"(row), "r"(barrier)
      : "memory");
}

DEVICE void tma_multicast(shared_address to, const tensor_map *map, int row, int column,
                          shared_address barrier, uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(map), "r"(column), "r"(row), "r"(barrier), "h"(blocks)
      : "memory");
}

DEVICE void tma_load_4d(shared_address to, const tensor_map *map, int batch, int plane, int row, int column,
                        shared_address barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
      "l"(map), "r"(column), "r"(row), "r"(plane), "r"(batch), "r"(barrier)
      : "memory");
}

DEVICE void tma_multicast_4d(shared_address to, const tensor_map *map, int batch, int plane, int row,
                             int column, shared_address barrier, uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(map), "r"(column), "r"(row), "r"(plane), "r"(batch), "r"(barrier), "h"(blocks)
      : "memory");
}

// Makes this thread's writes to shared memory visible to TMA and to wgmma.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Each store is a group of its own.
DEVICE void tma_store(const tensor_map *map, int row, int column, shared_address from) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];\n"
      "cp.async.bulk.commit_group;" ::"l"(map),
      "r"(column), "r"(row), "r"(from)
      : "memory");
}

// As tma_store.
DEVICE void tma_store_4d(const tensor_map *map, int batch, int plane, int row, int column,
                         shared_address from) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];\n"
      "cp.async.bulk.commit_group;" ::"l"(map),
      "r"(column), "r"(row), "r"(plane), "r"(batch), "r"(from)
      : "memory");
}

// Waits until at most PENDING of this thread's stores are still reading shared memory.
template <int PENDING>
DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}
