// Rounding to 8 bits, with Hopper's conversion to fp8 and its dependent launch.
#include "quantize/gpu/quantize.cuh"

KERNEL(sm90_quantize, quantize_problem, QUANTIZE_THREADS, 1) { quantize_kernel<true>{params}.run(); }
