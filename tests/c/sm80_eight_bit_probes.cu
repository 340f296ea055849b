#include "eight_bit_probes.cuh"

KERNEL(probe_mma_int8, probe_params, 128, 1) {
  probe_product<int32_t>(params, [&](int32_t(&acc)[PROBE_WIDTH / 2], uint32_t metadata) {
    uint32_t a[4], b[4];
    load_a_fragment(params, a);
    UNROLL for (int first = 0; first < PROBE_WIDTH; first += 8) {
      UNROLL for (int at = 0; at < 4; at++) {
        b[at] = word_at(params, b_byte(first + thread_index() % WARP / 4, 16 * at + thread_index() % 4 * 4));
      }
      mma_sparse_8_bit(reinterpret_cast<int32_t(&)[4]>(acc[first / 2]), a, b, metadata);
    }
  });
}

// The factors are 2^15 and 2^127, which bring subnormal numbers into view, and the terms are 2.
KERNEL(probe_byte_numbers, probe_params, 64, 1) {
  auto values = load_global((const packet<float, 4> *)params.in + thread_index());
  uint32_t bytes = round_to_int8(values.at), small = thread_index() * 0x20001;
  packet<uint32_t, 8> results = {{bytes, extend_signs<0>(bytes), extend_signs<1>(bytes),
                                  fma_pair<f16>(small, 0x78007800, 0x40004000),
                                  fma_pair<bf16>(small, 0x7F007F00, 0x40004000)}};
  UNROLL for (int at = 0; at < 8; at++) store_global(params.out + 8 * thread_index() + at, results.at[at]);
}
