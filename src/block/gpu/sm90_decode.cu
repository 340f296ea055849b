// The few-token kernel, with Hopper's dependent launch.
#include "block/gpu/decode.cuh"

DECODE_KERNELS(90)
