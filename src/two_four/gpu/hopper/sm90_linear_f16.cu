// Each number type has a file of its own, so that the two compile side by side.
#include "two_four/gpu/hopper/kernel.cuh"

#define TILE(...) SM90_LINEAR_KERNEL(f16, __VA_ARGS__)
SM90_TILES(TILE)
