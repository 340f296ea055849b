// The few-token kernels, with Hopper's dependent launch.
#include "two_four/gpu/decode/decode.cuh"

#define BOTH_TYPES(...) DECODE_KERNEL(90, f16, __VA_ARGS__) DECODE_KERNEL(90, bf16, __VA_ARGS__)
SM90_DECODE_TILES(BOTH_TYPES)
