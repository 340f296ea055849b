// The few-token kernels, for any GPU.
#include "two_four/gpu/decode/decode.cuh"

#define BOTH_TYPES(...) DECODE_KERNEL(80, f16, __VA_ARGS__) DECODE_KERNEL(80, bf16, __VA_ARGS__)
SM80_DECODE_TILES(BOTH_TYPES)
