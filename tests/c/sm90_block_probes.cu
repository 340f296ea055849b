#include "cuda/ptx/stack.cuh"
#include "cuda/ptx/streaming.cuh"
#include "cuda/ptx/transpose.cuh"
#include "cuda/ptx/wgmma_oriented.cuh"
#include "probes.cuh"

KERNEL(probe_matrices, probe_params, 32, 1) {
  const piece given = load_settled((const piece *)params.in + thread_index());
  store_matrices(shared_base() + 16 * (31 - thread_index()), given.at);
  sync_warp();
  dump_shared(params, 128);
  store_global(params.out + 128 + thread_index(), transpose_matrix(given.at[0]));
}

// Each of two blocks loads a box of `variant` bytes from matrix (0, rank), and multicasts one from (1, rank).
// They go to the starts of the first three kilobytes.
KERNEL(probe_stack, probe_params, 32, 1) {
  const shared_address barrier = probe_barrier();
  const int rank = block_index();
  init_probe_barrier(1);
  if (elect_one()) {
    barrier_arrive_expecting(barrier, 3 * params.variant);
    stack_load(shared_base(), &params.in_map, 0, rank, 3, 16, barrier);
    stack_multicast(shared_base() + 1024 * (1 + rank), &params.in_map, 1, rank, 3, 16, barrier, 3);
  }
  barrier_wait(barrier, 0);
  dump_shared(params, 768);
  sync_cluster_relaxed();
}

// Stores the input's first kilobyte as a box of matrix (1, 1).
KERNEL(probe_stack_store, probe_params, 64, 1) {
  fill_shared(params, 64);
  if (thread_index() != 0) return;
  stack_store(&params.out_map, 1, 1, 3, 16, shared_base());
  wait_for_store_reads<0>();
}

// a is at the start of the input and b 4096 bytes on, in panels of 16 rows of `variant` bytes.
KERNEL(probe_wgmma_transposed, probe_params, 128, 1) {
  fill_shared(params, 512);
  const int row_bytes = params.variant;
  const uint64_t swizzle = row_bytes == 128 ? 1 : row_bytes == 64 ? 2 : 3;
  const uint64_t a = core_matrix_descriptor(shared_base(), 16 * row_bytes, 8 * row_bytes) | swizzle << 62;
  float sums[PROBE_WIDTH / 2] = {};
  pin_sums(sums);
  wgmma_begin();
  wgmma_oriented<f16, true, true>(sums, a, advance_descriptor(a, 4096));
  wgmma_commit();
  wgmma_wait<0>();
  pin_sums(sums);
  dump_sums(params, sums);
}
