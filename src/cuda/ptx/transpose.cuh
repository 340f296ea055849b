// 8x8 matrices of 16-bit elements, of which lane 4g + t holds elements 2t and 2t + 1 of row g.
#pragma once

#include "cuda/ptx/memory.cuh"

DEVICE uint32_t transpose_matrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// The inverse of load_matrices. Needs sm_90.
DEVICE void store_matrices(shared_address row, const uint32_t (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(from[0]),
               "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

// As load_matrices, with each matrix transposed: lane 4g + t receives element g of rows 2t and 2t + 1.
DEVICE void load_matrices_transposed(uint32_t (&to)[4], shared_address row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}
