#include "cuda/ptx/all.cuh"
#include "probes.h"

// Each warp finds its least word, and every thread takes a work id from the last word.
KERNEL(probe_turns, probe_params, 64, 1) {
  store_global(params.out + thread_index(), uint32_t(warp_min(int(load_global(params.in + thread_index())))));
  store_global(params.out + 64 + thread_index(), uint32_t(atomic_increment((int *)params.out + 128)));
}

// The input is a, 64 x 16, and then b, 64 x 16, in fp16. Every variant gives twice a * transpose(b): with a
// in shared memory, in registers, or in registers and with b transposed. Each thread writes half of its
// accumulators.
KERNEL(probe_wgmma_chained, probe_params, 128, 1) {
  const shared_address a = shared_base(), b = a + 8192;
  const int lane = thread_index() % WARP;
  const bool is_transposed = params.variant == 2;
  for (int at = thread_index(); at < 1024; at += WARPGROUP) {
    const int row = at / 16, k = at % 16;
    store_shared(a + swizzled(row, k / 8) + k % 8 * 2, load_global((const uint16_t *)params.in + at));
    store_shared(b + (is_transposed ? swizzled(k, row / 8) + row % 8 * 2 : swizzled(row, k / 8) + k % 8 * 2),
                 load_global((const uint16_t *)params.in + 1024 + at));
  }
  fence_proxy_async();
  sync_block();
  uint32_t held[1][4];
  ldmatrix(held[0], a + swizzled(thread_index() / WARP * 16 + lane % 16, lane / 16));
  pin_registers(held);
  auto finish = [&](float(&acc)[32]) {
    wgmma_commit();
    wgmma_wait<0>();
    pin_registers(acc);
    UNROLL for (int at = 0; at < 16; at++) store_global((float *)params.out + 16 * thread_index() + at,
                                                        acc[at / 2 * 4 + at / 2 % 2 * 2 + at % 2]);
  };
  float acc[32];
  if (params.variant == 0) {
    wgmma_fence();
    wgmma_overwriting<f16>(acc, swizzled_descriptor(a), swizzled_descriptor(b));
    wgmma<f16>(acc, swizzled_descriptor(a), swizzled_descriptor(b));
    finish(acc);
  } else if (params.variant == 1) {
    wgmma_fence();
    wgmma_rs<f16, false, true>(acc, held[0], swizzled_descriptor(b));
    wgmma_rs<f16, false>(acc, held[0], swizzled_descriptor(b));
    finish(acc);
  } else {
    wgmma_fence();
    wgmma_rs<f16, true, true>(acc, held[0], swizzled_descriptor(b));
    wgmma_rs<f16, true>(acc, held[0], swizzled_descriptor(b));
    finish(acc);
  }
}

// The first warp's wait ends only if the second arrives for three, and it must then see that warp's word.
KERNEL(probe_arrive_many, probe_params, 64, 1) {
  const shared_address barrier = shared_base(), word = barrier + 8;
  if (thread_index() == 0) mbarrier_init(barrier, 4);
  fence_mbarrier_init();
  sync_block();
  if (thread_index() == WARP) {
    store_shared(word, load_global(params.in));
    mbarrier_arrive_many(barrier, 3);
  } else if (thread_index() == 0) {
    mbarrier_arrive(barrier);
    mbarrier_wait(barrier, 0);
    store_global(params.out, load_shared<uint32_t>(word));
  }
}

KERNEL(probe_or_shared, probe_params, 128, 1) {
  const uint32_t given = load_global(params.in + thread_index());
  store_shared(shared_base() + 4 * thread_index(), 0);
  sync_block();
  atomic_or_shared(shared_base() + 4 * (given % 8), 1U << given / 8 % 32);
  sync_block();
  store_global(params.out + thread_index(), load_shared<uint32_t>(shared_base() + 4 * thread_index()));
}
