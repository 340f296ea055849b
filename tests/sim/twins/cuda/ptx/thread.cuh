// The files in this folder are the CPU twins of src/cuda/ptx, which they shadow on the include path.
#pragma once

#include "sim.h"

using sim::block_index;
using sim::block_threads;
using sim::grid_blocks;
using sim::sync_cluster;
using sim::sync_threads;
using sim::thread_index;
using sim::wait_for_previous_kernel;

#define KERNEL(name, Params, threads, blocks_per_sm)                                             \
  static void name(const Params &params);                                                        \
  static const bool name##_registered = sim::register_kernel(                                    \
      {#name, [](const void *params) { name(*static_cast<const Params *>(params)); }, threads}); \
  static void name(const Params &params)

inline void sync_block() { sync_threads(0, block_threads()); }
inline void sync_cluster_relaxed() { sync_cluster(); }
inline void allow_next_kernel() { sim::require_sm90("griddepcontrol"); }

template <int COUNT>
void shrink_registers() {
  static_assert(COUNT % 8 == 0 && COUNT >= 24 && COUNT <= 256);
  sim::require_sm90("setmaxnreg");
}

template <int COUNT>
void grow_registers() {
  shrink_registers<COUNT>();
}
