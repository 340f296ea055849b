// What the Hopper probes share.
#pragma once

#include "cuda/ptx/all.cuh"
#include "probes.h"

using piece = packet<uint32_t, 4>;

DEVICE shared_address probe_barrier() { return shared_base() + PROBE_SHARED_BYTES - 8; }

DEVICE void init_probe_barrier(int arrivals) {
  if (thread_index() == 0) {
    mbarrier_init(probe_barrier(), arrivals);
    fence_mbarrier_init();
  }
  sync_cluster();
}

// Each block writes the start of its shared memory to its own part of the output.
DEVICE void dump_shared(const probe_params &params, int words) {
  for (int at = thread_index(); at < words; at += block_threads()) {
    store_global(params.out + block_index() * words + at, load_shared<uint32_t>(shared_base() + 4 * at));
  }
}

DEVICE void fill_shared(const probe_params &params, int pieces) {
  for (int at = thread_index(); at < pieces; at += block_threads()) {
    store_shared(shared_base() + 16 * at, load_global((const piece *)params.in + at));
  }
  fence_proxy_async();
  sync_block();
}

DEVICE void dump_sums(const probe_params &params, const float (&acc)[PROBE_WIDTH / 2]) {
  UNROLL for (int at = 0; at < PROBE_WIDTH / 2; at++) {
    store_global((float *)params.out + thread_index() * (PROBE_WIDTH / 2) + at, acc[at]);
  }
}
