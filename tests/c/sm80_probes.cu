#include "cuda/ptx/all.cuh"
#include "probes.h"

KERNEL(probe_indices, probe_params, 64, 1) {
  store_global(params.out + block_index() * block_threads() + thread_index(),
               uint32_t(grid_blocks() << 16 | block_index() << 8 | thread_index()));
}

KERNEL(probe_shuffle, probe_params, 64, 1) {
  store_global(params.out + thread_index(),
               shuffle(load_weight(params.in + thread_index()), thread_index() * 5 % WARP));
}

// Swaps words across the block, then between the warps of each half, then between neighbouring lanes.
KERNEL(probe_syncs, probe_params, 128, 1) {
  uint32_t word = load_global(params.in + thread_index());
  auto exchange = [&](int round, int flip, auto sync) {
    store_shared(shared_base() + 512 * round + 4 * thread_index(), word);
    sync();
    word = load_shared<uint32_t>(shared_base() + 512 * round + 4 * (thread_index() ^ flip));
  };
  exchange(0, 127, [] { sync_block(); });
  exchange(1, 32, [] { sync_threads(1 + thread_index() / 64, 64); });
  exchange(2, 1, [] { sync_warp(); });
  store_global(params.out + thread_index(), word);
}

KERNEL(probe_atomic_min, probe_params, 64, 1) {
  atomic_min((uint64_t *)params.out, uint64_t(thread_index() ^ 37) << 32 | thread_index());
}

KERNEL(probe_numbers, probe_params, 32, 1) {
  auto given = load_global((const packet<float, 2> *)params.in + thread_index());
  packet<uint32_t, 2> pairs = {
      {round_pair<f16>(given.at[0], given.at[1]), round_pair<bf16>(given.at[0], given.at[1])}};
  store_global((packet<uint32_t, 2> *)params.out + thread_index(), pairs);
  packet<float, 4> results = {{widen<f16>(pairs.at[0]), widen<bf16>(pairs.at[1]), fast_exp2(given.at[0]),
                               fast_reciprocal(given.at[0])}};
  store_global((packet<float, 4> *)(params.out + 64) + thread_index(), results);
}

KERNEL(probe_pick_bytes, probe_params, 64, 1) {
  auto given = load_global((const packet<uint32_t, 4> *)params.in + thread_index());
  store_global(params.out + thread_index(), byte_permute(given.at[0], given.at[1], given.at[2] & 0xFFFF7777));
}

// Two groups of copies, the second zero-filled for odd threads.
KERNEL(probe_copy_async, probe_params, 32, 1) {
  using piece = packet<uint32_t, 4>;
  int lane = thread_index();
  cp_async(shared_base() + 16 * lane, params.in + 4 * lane);
  cp_async_commit();
  cp_async(shared_base() + 512 + 16 * lane, params.in + 128 + 4 * lane, lane % 2 == 0);
  cp_async_commit();
  cp_async_wait<1>();
  store_global((piece *)params.out + lane, load_shared<piece>(shared_base() + 16 * lane));
  cp_async_wait<0>();
  store_global((piece *)params.out + 32 + lane, load_shared<piece>(shared_base() + 512 + 16 * lane));
}

KERNEL(probe_load_matrices, probe_params, 32, 1) {
  int lane = thread_index();
  store_shared(shared_base() + 16 * lane, load_global((const packet<uint32_t, 4> *)params.in + lane));
  sync_warp();
  packet<uint32_t, 4> loaded;
  ldmatrix(loaded.at, shared_base() + 16 * (31 - lane));
  store_global((packet<uint32_t, 4> *)params.out + lane, loaded);
}

template <class T>
DEVICE void probe_mma_as(const probe_params &params) {
  auto a = load_global((const packet<uint32_t, 4> *)params.in + thread_index());
  auto b = load_global((const packet<uint32_t, 4> *)params.in + 32 + thread_index());
  uint32_t metadata = load_global(params.in + 256 + thread_index());
  packet<float, 4> acc = {{1, 1, 1, 1}};
  if (!(params.variant & PRODUCT_SPARSE)) {
    mma<T>(acc.at, a.at, {b.at[0], b.at[1]});
  } else if (params.variant & PRODUCT_SELECTOR) {
    mma_sparse<T, 1>(acc.at, a.at, b.at, metadata);
  } else {
    mma_sparse<T, 0>(acc.at, a.at, b.at, metadata);
  }
  store_global((packet<float, 4> *)params.out + thread_index(), acc);
}

KERNEL(probe_mma, probe_params, 32, 1) {
  if (params.variant & PRODUCT_BF16) {
    probe_mma_as<bf16>(params);
  } else {
    probe_mma_as<f16>(params);
  }
}
