#include "cuda/ptx/all.cuh"
#include "cuda/ptx/atomic_or.cuh"
#include "probes.h"

KERNEL(probe_or_shared, probe_params, 128, 1) {
  const uint32_t given = load_global(params.in + thread_index());
  store_shared(shared_base() + 4 * thread_index(), 0);
  sync_block();
  atomic_or_shared(shared_base() + 4 * (given % 8), 1U << given / 8 % 32);
  sync_block();
  store_global(params.out + thread_index(), load_shared<uint32_t>(shared_base() + 4 * thread_index()));
}
