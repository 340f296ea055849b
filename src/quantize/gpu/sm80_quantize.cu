// Rounding to 8 bits, on any GPU.
#include "quantize/gpu/quantize.cuh"

KERNEL(sm80_quantize, quantize_problem, QUANTIZE_THREADS, 1) { quantize_kernel<false>{params}.run(); }
