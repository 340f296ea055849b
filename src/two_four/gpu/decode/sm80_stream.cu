// The few-token kernels for quantised weights, on any GPU.
#include "two_four/gpu/decode/stream.cuh"

#define W8(...) STREAM_KERNEL(80, w8_f16, __VA_ARGS__) STREAM_KERNEL(80, w8_bf16, __VA_ARGS__)
#define W4(...) STREAM_KERNEL(80, w4_f16, __VA_ARGS__) STREAM_KERNEL(80, w4_bf16, __VA_ARGS__)
#define W8A8(...) STREAM_KERNEL(80, w8a8_int8, __VA_ARGS__)
SM80_W8_STREAM_TILES(W8)
SM80_W8A8_STREAM_TILES(W8A8)
SM80_W4_STREAM_TILES(W4)
