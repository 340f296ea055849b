// The copy engine on stacks of matrices, [batch, plane, row, column], as cuda_map_stack describes them.
#pragma once

#include "cuda/ptx/bulk.cuh"

DEVICE void stack_load(shared_address to, const tensor_map *map, int batch, int plane, int row, int column,
                       shared_address barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
      "l"(map), "r"(column), "r"(row), "r"(plane), "r"(batch), "r"(barrier)
      : "memory");
}

DEVICE void stack_multicast(shared_address to, const tensor_map *map, int batch, int plane, int row,
                            int column, shared_address barrier, uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(map), "r"(column), "r"(row), "r"(plane), "r"(batch), "r"(barrier), "h"(blocks)
      : "memory");
}

// As tensor_store.
DEVICE void stack_store(const tensor_map *map, int batch, int plane, int row, int column,
                        shared_address from) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];\n"
      "cp.async.bulk.commit_group;" ::"l"(map),
      "r"(column), "r"(row), "r"(plane), "r"(batch), "r"(from)
      : "memory");
}
