// The whole device vocabulary. Kernels use these wrappers, and never PTX of their own.
#pragma once

#include "cuda/ptx/bits.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/ldmatrix.cuh"
#include "cuda/ptx/mbarrier.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/number.cuh"
#include "cuda/ptx/thread.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/warp.cuh"
#include "cuda/ptx/wgmma.cuh"

// The warp's number in its block. The shuffle tells the compiler that all lanes agree on it, so that a branch
// on a warp's role does not diverge, and its addresses can stay in uniform registers.
DEVICE int uniform_warp_index() { return shuffle(thread_index() / WARP, 0); }
