// Packing tokens (pack.cuh), on any GPU.
#include "two_four/gpu/inputs/pack.cuh"

KERNEL(sm80_pack_inputs_f16, packing_params, PACKING_THREADS, 4) { pack_inputs<f16>(params); }
KERNEL(sm80_pack_inputs_bf16, packing_params, PACKING_THREADS, 4) { pack_inputs<bf16>(params); }
