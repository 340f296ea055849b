#pragma once

#include "cuda/device/ptx/bulk.cuh"

using sim::stack_load;

inline void stack_multicast(shared_address to, const tensor_map *map, int batch, int plane, int row, int column,
                            shared_address barrier, uint16_t blocks) {
  stack_load(to, map, batch, plane, row, column, barrier, blocks);
}
