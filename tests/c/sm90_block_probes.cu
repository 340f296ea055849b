#include "probes.cuh"

KERNEL(probe_matrices, probe_params, 32, 1) {
  const piece given = load_early((const piece *)params.in + thread_index());
  stmatrix(shared_base() + 16 * (31 - thread_index()), given.at);
  sync_warp();
  dump_shared(params, 128);
  store_global(params.out + 128 + thread_index(), movmatrix_trans(given.at[0]));
}

// Each of two blocks loads a box of `variant` bytes from matrix (0, rank), and multicasts one from (1, rank).
// They go to the starts of the first three kilobytes.
KERNEL(probe_stack, probe_params, 32, 1) {
  const shared_address barrier = probe_barrier();
  const int rank = block_index();
  init_probe_barrier(1);
  if (elect_one()) {
    mbarrier_arrive_expect_tx(barrier, 3 * params.variant);
    tma_load_4d(shared_base(), &params.in_map, 0, rank, 3, 16, barrier);
    tma_multicast_4d(shared_base() + 1024 * (1 + rank), &params.in_map, 1, rank, 3, 16, barrier, 3);
  }
  mbarrier_wait(barrier, 0);
  dump_shared(params, 768);
  sync_cluster_relaxed();
}

// Stores the input's first kilobyte as a box of matrix (1, 1).
KERNEL(probe_stack_store, probe_params, 64, 1) {
  fill_shared(params, 64);
  if (thread_index() != 0) return;
  tma_store_4d(&params.out_map, 1, 1, 3, 16, shared_base());
  tma_store_wait<0>();
}

// a is at the start of the input and b 4096 bytes on, in panels of 16 rows of `variant` bytes.
KERNEL(probe_wgmma_transposed, probe_params, 128, 1) {
  fill_shared(params, 512);
  const int row_bytes = params.variant;
  const uint64_t swizzle = row_bytes == 128 ? 1 : row_bytes == 64 ? 2 : 3;
  const uint64_t a = core_matrix_descriptor(shared_base(), 16 * row_bytes, 8 * row_bytes) | swizzle << 62;
  float acc[PROBE_WIDTH / 2] = {};
  pin_registers(acc);
  wgmma_fence();
  wgmma<f16, true, true>(acc, a, advance_descriptor(a, 4096));
  wgmma_commit();
  wgmma_wait<0>();
  pin_registers(acc);
  dump_sums(params, acc);
}
