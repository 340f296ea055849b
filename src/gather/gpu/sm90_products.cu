// The gathered products, with Hopper's clusters and dependent launch.
#include "gather/gpu/products.cuh"

SM90_GATHER_TILES(TILE_KERNELS)
