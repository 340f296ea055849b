// The few-token kernel, for any GPU.
#include "block/decode.cuh"

DECODE_KERNELS(80)
