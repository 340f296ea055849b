// Hopper's kernel for 8-bit weights and an 8-bit x.
#include "two_four/gpu/hopper/kernel.cuh"

#define TILE(...) SM90_LINEAR_KERNEL(w8a8_int8, __VA_ARGS__) SM90_LINEAR_KERNEL(w8a8_e4m3, __VA_ARGS__)
SM90_W8A8_TILES(TILE)

#define FP8_TILE(...) SM90_LINEAR_KERNEL(w8a8_e4m3, __VA_ARGS__)
SM90_FP8_TILES(FP8_TILE)

#define PROMOTED_TILE(...) SM90_LINEAR_KERNEL(promoted_w8a8_e4m3, __VA_ARGS__)
SM90_PROMOTED_TILES(PROMOTED_TILE)
