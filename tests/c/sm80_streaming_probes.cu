#include "cuda/device/ptx/counter.cuh"
#include "cuda/device/ptx/memory.cuh"
#include "cuda/device/ptx/streaming.cuh"
#include "probes.h"

KERNEL(probe_streaming, probe_params, 32, 1) {
  using piece = packet<uint32_t, 4>;
  int lane = thread_index();
  store_global((piece *)params.out + lane, load_streaming((const piece *)params.in + 31 - lane));
  store_global(params.out + 128 + lane, load_settled(params.in + 3 * lane));
}

KERNEL(probe_increment_shared, probe_params, 128, 1) {
  store_shared(shared_base() + 4 * thread_index(), 0);
  sync_block();
  increment_shared(shared_base() + 4 * (load_global(params.in + thread_index()) % 8));
  sync_block();
  store_global(params.out + thread_index(), load_shared<uint32_t>(shared_base() + 4 * thread_index()));
}
