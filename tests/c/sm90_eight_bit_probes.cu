#include "eight_bit_probes.cuh"

KERNEL(probe_round_to_e4m3, probe_params, 64, 1) {
  store_global(params.out + thread_index(),
               round_to_e4m3(load_global((const packet<float, 4> *)params.in + thread_index()).at));
}

template <class Acc, bool IS_HELD>
DEVICE void probe_wgmma_of(const probe_params &params) {
  for (int byte = 4 * thread_index(); byte < OPERAND_BYTES; byte += 4 * WARPGROUP)
    store_shared(shared_base() + byte, word_at(params, byte));
  fence_proxy_async();
  sync_block();
  probe_product<Acc>(params, [&](Acc(&acc)[PROBE_WIDTH / 2], uint32_t metadata) {
    uint32_t a[4];
    load_a_fragment(params, a);
    pin_registers(a);
    pin_registers(acc);
    wgmma_fence();
    if constexpr (IS_HELD) {
      wgmma_sparse_rs<bf16, 1>(acc, a, swizzled_descriptor(shared_base()), metadata);
    } else {
      wgmma_sparse_8_bit(acc, core_matrix_descriptor(shared_base() + A_AT, 128, 256),
                         swizzled_descriptor(shared_base()), metadata);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin_registers(acc);
  });
}

KERNEL(probe_wgmma_int8, probe_params, 128, 1) { probe_wgmma_of<int32_t, false>(params); }
KERNEL(probe_wgmma_e4m3, probe_params, 128, 1) { probe_wgmma_of<float, false>(params); }
KERNEL(probe_wgmma_held, probe_params, 128, 1) { probe_wgmma_of<float, true>(params); }
