// Where a thread is, and how it meets others: bar, barrier.cluster, griddepcontrol and setmaxnreg. Grids and
// blocks are one-dimensional.
//
// Each header in this folder wraps one family of PTX instructions, and has a CPU twin of the same name in
// tests/sim/twins. A wrapper says so if it needs sm_90.
#pragma once

#include "cuda/ptx/types.cuh"

// Defines a kernel, which reads its one argument as `params`.
#define KERNEL(name, Params, threads, blocks_per_sm)                   \
  extern "C" __global__ void __launch_bounds__(threads, blocks_per_sm) \
      name(const __grid_constant__ Params params)

DEVICE int thread_index() { return threadIdx.x; }
DEVICE int block_threads() { return blockDim.x; }
DEVICE int block_index() { return blockIdx.x; }
DEVICE int grid_blocks() { return gridDim.x; }
DEVICE void sync_block() { __syncthreads(); }

// Meets `threads` threads, in whole warps, at one of the barriers 1 to 15.
DEVICE void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// ---- The rest need sm_90 ----

// Every thread of the cluster meets. No memory is ordered.
DEVICE void sync_cluster_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// The same, and each then sees the others' writes to their own shared memory. The barrier's own ordering
// would also cover global memory, which costs a trip to L2.
DEVICE void sync_cluster() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  sync_cluster_relaxed();
}

// Lets a dependent launch start, once every block has said so.
DEVICE void allow_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

// Until this returns, a thread of a dependent launch may touch no global memory but packed weights.
DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// A whole warpgroup changes its registers per thread.
template <int COUNT>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}
