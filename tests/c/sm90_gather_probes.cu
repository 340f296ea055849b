#include "cuda/device/ptx/cluster.cuh"
#include "cuda/device/ptx/memory.cuh"
#include "probes.h"

// Each block of a cluster of two reads what the other wrote to its own shared memory.
KERNEL(probe_sync_cluster_shared, probe_params, 64, 1) {
  using four = packet<float, 4>;
  int at = block_index() * block_threads() + thread_index();
  shared_address mine = shared_base() + 16 * thread_index();
  store_shared(mine, load_global((const four *)params.in + at));
  sync_cluster_shared();
  store_global((four *)params.out + at, load_cluster(in_block(mine, block_index() ^ 1)));
  sync_cluster_relaxed();
}
