// Hopper's kernel for int4 weights.
#include "two_four/gpu/hopper/kernel.cuh"

#define TILE(...) SM90_LINEAR_KERNEL(w4_f16, __VA_ARGS__) SM90_LINEAR_KERNEL(w4_bf16, __VA_ARGS__)
SM90_W4_TILES(TILE)
