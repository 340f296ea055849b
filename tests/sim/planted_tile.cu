// One tile of the Hopper kernel, compiled against headers in which a fault has been planted.
#include "two_four/gpu/hopper/kernel.cuh"

SM90_LINEAR_KERNEL(f16, 64, 64)
SM90_LINEAR_KERNEL(bf16, 64, 64)
