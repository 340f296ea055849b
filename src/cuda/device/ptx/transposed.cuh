// Fragments from a matrix that lies the other way round in shared memory.
#pragma once

#include "cuda/device/ptx/memory.cuh"

// As load_matrices, with each matrix transposed: lane 4g + t receives element g of rows 2t and 2t + 1.
DEVICE void load_matrices_transposed(uint32_t (&to)[4], shared_address row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}
