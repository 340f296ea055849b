#include "probes.cuh"

KERNEL(probe_store_matrices, probe_params, 32, 1) {
  stmatrix_trans(shared_base() + 16 * (31 - thread_index()),
                 load_global((const piece *)params.in + thread_index()).at);
  sync_warp();
  dump_shared(params, 128);
}

KERNEL(probe_elect_and_registers, probe_params, 384, 1) {
  if (thread_index() < WARPGROUP) {
    shrink_registers<40>();
    store_global(params.out + thread_index(), uint32_t(elect_one()));
  } else {
    grow_registers<232>();
    store_global(params.out + thread_index(), uint32_t(elect_one()));
  }
}

// Adds one to every word. A chain of these only counts right if each waits for the one before.
KERNEL(probe_dependent, probe_params, 32, 1) {
  allow_next_kernel();
  tma_prefetch_bytes(params.in, 128);
  wait_for_previous_kernel();
  store_global(params.out + thread_index(), load_global(params.out + thread_index()) + 1);
}

// Two blocks swap data, and meet at each other's barrier instead of the cluster's.
KERNEL(probe_cluster, probe_params, 32, 1) {
  int other = 1 - block_index();
  store_shared(shared_base() + 16 * thread_index(),
               load_global((const piece *)params.in + 32 * block_index() + thread_index()));
  init_probe_barrier(2 * WARP);
  auto theirs = load_cluster(in_block(shared_base() + 16 * thread_index(), other));
  store_global((packet<float, 4> *)params.out + 32 * block_index() + thread_index(), theirs);
  mbarrier_wait(probe_barrier(), 1);
  for (int phase = 0; phase < 3; phase++) {
    mbarrier_arrive(probe_barrier());
    mbarrier_arrive_remote(in_block(probe_barrier(), other));
    mbarrier_wait(probe_barrier(), phase % 2);
    sync_cluster_relaxed();
  }
}

// Two blocks send each other their data.
KERNEL(probe_store_async, probe_params, 32, 1) {
  const int other = 1 - block_index();
  init_probe_barrier(1);
  store_async(in_block(shared_base() + 16 * thread_index(), other),
              load_global((const piece *)params.in + 32 * block_index() + thread_index()),
              in_block(probe_barrier(), other));
  if (elect_one()) mbarrier_arrive_expect_tx(probe_barrier(), 512);
  mbarrier_wait(probe_barrier(), 0);
  dump_shared(params, 128);
}

// Loads 128 bytes, and streams 128 more.
KERNEL(probe_bulk, probe_params, 32, 1) {
  init_probe_barrier(1);
  if (elect_one()) {
    mbarrier_arrive_expect_tx(probe_barrier(), 256);
    tma_load_bytes(shared_base(), params.in, 128, probe_barrier());
    tma_stream_bytes(shared_base() + 128, params.in + 32, 128, probe_barrier());
  }
  mbarrier_wait(probe_barrier(), 0);
  dump_shared(params, 64);
}

// Each of two blocks loads a box of 8 rows from column 24, and multicasts another. Box 0 starts at row
// `rank`, and boxes 1 and 2 at rows 4 and 8.
KERNEL(probe_tensor_load, probe_params, 32, 1) {
  init_probe_barrier(1);
  int rank = block_index();
  if (elect_one()) {
    prefetch_tensor_map(&params.in_map);
    mbarrier_arrive_expect_tx(probe_barrier(), 3072);
    tma_load(shared_base(), &params.in_map, rank, 24, probe_barrier());
    tma_multicast(shared_base() + 1024 * (1 + rank), &params.in_map, 4 * (1 + rank), 24, probe_barrier(), 3);
  }
  mbarrier_wait(probe_barrier(), 0);
  dump_shared(params, 768);
  sync_cluster_relaxed();
}

KERNEL(probe_tensor_store, probe_params, 32, 1) {
  fill_shared(params, 64);
  if (thread_index() != 0) return;
  tma_store(&params.out_map, 4, 24, shared_base());
  tma_store_wait<0>();
}

// Shared memory holds b, as swizzled rows, then a, as two core matrices along K, then the metadata.
template <class T, int VARIANT>
DEVICE void probe_wgmma_as(const probe_params &params) {
  constexpr int A_AT = PROBE_WIDTH * 128, METADATA_AT = A_AT + 2048;
  fill_shared(params, (METADATA_AT + 512) / 16);
  uint64_t a = core_matrix_descriptor(shared_base() + A_AT, 128, 256);
  uint64_t b = advance_descriptor(swizzled_descriptor(shared_base()), 64);
  uint32_t metadata = load_shared<uint32_t>(shared_base() + METADATA_AT + 4 * thread_index());
  float acc[PROBE_WIDTH / 2];
  UNROLL for (float &sum : acc) sum = 1;
  pin_registers(acc);
  wgmma_fence();
  if constexpr (VARIANT & PRODUCT_SPARSE) {
    wgmma_sparse<T, VARIANT / PRODUCT_SELECTOR>(acc, a, b, metadata);
  } else {
    wgmma<T>(acc, a, b);
  }
  wgmma_commit();
  wgmma_wait<0>();
  pin_registers(acc);
  dump_sums(params, acc);
}

KERNEL(probe_wgmma_0, probe_params, 128, 1) { probe_wgmma_as<f16, 0>(params); }
KERNEL(probe_wgmma_1, probe_params, 128, 1) { probe_wgmma_as<bf16, 1>(params); }
KERNEL(probe_wgmma_2, probe_params, 128, 1) { probe_wgmma_as<f16, 2>(params); }
KERNEL(probe_wgmma_3, probe_params, 128, 1) { probe_wgmma_as<bf16, 3>(params); }
KERNEL(probe_wgmma_6, probe_params, 128, 1) { probe_wgmma_as<f16, 6>(params); }
KERNEL(probe_wgmma_7, probe_params, 128, 1) { probe_wgmma_as<bf16, 7>(params); }

// Mistakes that hardware lets pass, or hangs on. Only the simulator runs this.
KERNEL(probe_misuse, probe_params, 64, 1) {
  float acc[4] = {};
  const uint32_t zeros[4] = {};
  switch (params.variant) {
    case MISUSE_DEADLOCK:
      init_probe_barrier(1);
      if (thread_index() < WARP) return mbarrier_wait(probe_barrier(), 0);
      return sync_threads(3, 64);
    case MISUSE_MISALIGNED_SHARED: return store_shared(shared_base() + 8, piece{});
    case MISUSE_SHARED_OVERRUN: return store_shared(shared_base() + PROBE_SHARED_BYTES, 0);
    case MISUSE_GLOBAL_OVERRUN: return store_global(params.out - 1, 0U);
    case MISUSE_BAD_METADATA: return mma_sparse<f16, 0>(acc, zeros, zeros, 0x44444404);
    case MISUSE_EARLY_READ: return store_shared(shared_base(), load_global(params.in));
    case MISUSE_UNPUBLISHED_WRITE: store_shared(shared_base(), 0); [[fallthrough]];
    case MISUSE_UNFINISHED_STORE: return tma_store(&params.out_map, 0, 0, shared_base());
    case MISUSE_EXITED_BLOCK:
      sync_cluster();
      return (void)load_cluster(in_block(shared_base(), 1 - block_index()));
    case MISUSE_MISSING_WAITS:
      init_probe_barrier(1);
      if (thread_index() > 0) return;
      store_shared(shared_base(), piece{});
      cp_async(shared_base(), params.in);
      mbarrier_arrive_expect_tx(probe_barrier(), 16);
      tma_load_bytes(shared_base() + 16, params.in, 16, probe_barrier());
      for (int at = 0; at < 3; at++)
        store_global(params.out + at, load_shared<uint32_t>(shared_base() + 16 * at));
      return mbarrier_wait(probe_barrier(), 0);
    default: return store_global(params.out, uint32_t(thread_index()));
  }
}
