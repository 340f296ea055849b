#pragma once

#include "cuda/ptx/bulk.cuh"

inline void stack_load(shared_address to, const tensor_map *map, int batch, int plane, int row, int column,
                       shared_address barrier) {
  const tensor_map matrix = sim::matrix_of_stack(map, batch, plane);
  tensor_load(to, &matrix, row, column, barrier);
}

inline void stack_multicast(shared_address to, const tensor_map *map, int batch, int plane, int row,
                            int column, shared_address barrier, uint16_t blocks) {
  const tensor_map matrix = sim::matrix_of_stack(map, batch, plane);
  tensor_multicast(to, &matrix, row, column, barrier, blocks);
}

inline void stack_store(const tensor_map *map, int batch, int plane, int row, int column,
                        shared_address from) {
  const tensor_map matrix = sim::matrix_of_stack(map, batch, plane);
  tensor_store(&matrix, row, column, from);
}
