#include "eight_bit_probes.cuh"

KERNEL(probe_mma_int8, probe_params, 128, 1) { probe_mma_bytes<int32_t>(params); }

// The factors are 2^15 and 2^127, which bring subnormal numbers into view, and the terms are 2.
KERNEL(probe_byte_numbers, probe_params, 64, 1) {
  auto values = load_global((const packet<float, 4> *)params.in + thread_index());
  uint32_t bytes = round_to_int8(values.at), small = thread_index() * 0x20001;
  packet<uint32_t, 8> results = {{bytes, extend_signs<0>(bytes), extend_signs<1>(bytes),
                                  multiply_add_pair<f16>(small, 0x78007800, 0x40004000),
                                  multiply_add_pair<bf16>(small, 0x7F007F00, 0x40004000)}};
  UNROLL for (int at = 0; at < 8; at++) store_global(params.out + 8 * thread_index() + at, results.at[at]);
}
