// Hopper's kernel for 8-bit weights and a 16-bit x.
#include "two_four/gpu/hopper/kernel.cuh"

#define TILE(...) SM90_LINEAR_KERNEL(w8_f16, __VA_ARGS__) SM90_LINEAR_KERNEL(w8_bf16, __VA_ARGS__)
SM90_W8_TILES(TILE)
