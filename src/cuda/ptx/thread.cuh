// Where a thread is, and how it meets others. Grids and blocks are one-dimensional.
//
// Each file in this folder has a CPU twin of the same name in tests/sim/twins.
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
DEVICE void sync_warp() { __syncwarp(); }

// Meets `threads` threads, in whole warps, at one of the barriers 1 to 15.
DEVICE void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// The whole warp must take part.
template <class Word>
DEVICE Word shuffle(Word value, int from_lane) {
  return __shfl_sync(~0U, value, from_lane);
}

// The rest needs sm_90.

// True for one lane of a warp, all of which must call it. Unlike a test of the lane's number, it lets the
// compiler issue copies from uniform registers.
DEVICE bool elect_one() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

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
