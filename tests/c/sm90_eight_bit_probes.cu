#include "cuda/ptx/bulk.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "eight_bit_probes.cuh"

KERNEL(probe_round_to_e4m3, probe_params, 64, 1) {
  store_global(params.out + thread_index(),
               round_to_e4m3(load_global((const packet<float, 4> *)params.in + thread_index()).at));
}

template <class Sum, bool IS_HELD>
DEVICE void probe_wgmma_of(const probe_params &params) {
  for (int byte = 4 * thread_index(); byte < OPERAND_BYTES; byte += 4 * WARPGROUP)
    store_shared(shared_base() + byte, word_at(params, byte));
  publish_shared_writes();
  sync_block();
  probe_product<Sum>(params, [&](Sum(&sums)[PROBE_WIDTH / 2], uint32_t positions) {
    uint32_t a[4];
    load_a_fragment(params, a);
    pin_words(a);
    pin_sums(sums);
    wgmma_begin();
    if constexpr (IS_HELD) {
      wgmma_sparse_held<bf16, 1>(sums, a, swizzled_descriptor(shared_base()), positions);
    } else {
      wgmma_sparse_bytes(sums, core_matrix_descriptor(shared_base() + A_AT, 128, 256),
                         swizzled_descriptor(shared_base()), positions);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin_sums(sums);
  });
}

KERNEL(probe_wgmma_int8, probe_params, 128, 1) { probe_wgmma_of<int32_t, false>(params); }
KERNEL(probe_wgmma_e4m3, probe_params, 128, 1) { probe_wgmma_of<float, false>(params); }
KERNEL(probe_wgmma_held, probe_params, 128, 1) { probe_wgmma_of<float, true>(params); }
