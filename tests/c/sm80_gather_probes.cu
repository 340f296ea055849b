#include "cuda/ptx/all.cuh"
#include "probes.h"

KERNEL(probe_streaming, probe_params, 32, 1) {
  using piece = packet<uint32_t, 4>;
  int lane = thread_index();
  store_global((piece *)params.out + lane, load_streaming((const piece *)params.in + 31 - lane));
  store_global(params.out + 128 + lane, load_early(params.in + 3 * lane));
}

KERNEL(probe_increment_shared, probe_params, 128, 1) {
  store_shared(shared_base() + 4 * thread_index(), 0);
  sync_block();
  atomic_increment_shared(shared_base() + 4 * (load_global(params.in + thread_index()) % 8));
  sync_block();
  store_global(params.out + thread_index(), load_shared<uint32_t>(shared_base() + 4 * thread_index()));
}

KERNEL(probe_vote, probe_params, 64, 1) {
  uint32_t lanes = warp_ballot(load_global(params.in + thread_index()) % 3 == 0);
  store_global(params.out + thread_index(), lanes);
  store_global(params.out + 64 + thread_index(), uint32_t(lowest_bit(~0U << thread_index() % WARP)));
  store_global(params.out + 128 + thread_index(), warp_or(lanes & 3U << thread_index() % WARP));
  store_global(params.out + 192 + thread_index(),
               uint32_t(popcount(load_global(params.in + thread_index()))));
}

KERNEL(probe_load_matrices_transposed, probe_params, 32, 1) {
  using piece = packet<uint32_t, 4>;
  int lane = thread_index();
  store_shared(shared_base() + 16 * lane, load_global((const piece *)params.in + lane));
  sync_warp();
  piece loaded;
  ldmatrix_trans(loaded.at, shared_base() + 16 * lane);
  store_global((piece *)params.out + lane, loaded);
}
