// The few-token kernel, with Hopper's dependent launch.
#include "block/decode.cuh"

DECODE_KERNELS(90)
