// Moving 8x8 matrices of 16-bit elements between shared memory and a warp's registers: ldmatrix, stmatrix and
// movmatrix. In registers, lane 4g + t holds elements 2t and 2t + 1 of row g.
#pragma once

#include "cuda/ptx/types.cuh"

// Four 8x8 matrices of 16-bit elements. Lane 8i + r gives the address of row r of matrix i; lane 4g + t
// receives elements 2t and 2t + 1 of row g.
DEVICE void ldmatrix(uint32_t (&to)[4], shared_address row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

DEVICE uint32_t movmatrix_trans(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// As ldmatrix, with each matrix transposed: lane 4g + t receives element g of rows 2t and 2t + 1.
DEVICE void ldmatrix_trans(uint32_t (&to)[4], shared_address row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

// The inverse of ldmatrix, with each matrix transposed.
DEVICE void stmatrix_trans(shared_address row, const uint32_t (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

// The inverse of ldmatrix. Needs sm_90.
DEVICE void stmatrix(shared_address row, const uint32_t (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(from[0]),
               "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}
