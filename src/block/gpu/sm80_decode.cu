// The few-token kernel, for any GPU.
#include "block/gpu/decode.cuh"

DECODE_KERNELS(80)
