// The gathered products for every GPU, and for operands of any strides.
#include "gather/gpu/products.cuh"

SM80_GATHER_TILES(TILE_KERNELS)
