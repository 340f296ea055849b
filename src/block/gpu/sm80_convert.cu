// The steps of pruning and copying block weights.
#include "block/format/convert_steps.h"
#include "cuda/ptx/all.cuh"

KERNEL(sm80_block_convert, block_conversion, 256, 1) {
  const int64_t stride = int64_t(grid_blocks()) * block_threads();
  for (int64_t item = block_index() * block_threads() + thread_index(); item < convert_items(&params);
       item += stride)
    run_convert_step(&params, item);
}

// One GPU block finds the lowest key that is kept.
KERNEL(sm80_block_select, block_conversion, SELECT_THREADS, 1) {
  const int lane = thread_index() % WARP, warps = block_threads() / WARP;
  uint64_t lowest = 0;
  for (int bit = 63; bit >= 0; bit--) {
    const uint64_t trial = lowest | uint64_t(1) << bit;
    int count = count_keys_from(&params, trial, thread_index(), block_threads());
    for (int gap = 1; gap < WARP; gap *= 2) count += shuffle(count, lane ^ gap);
    const shared_address counts = shared_base() + bit % 2 * 4 * warps;
    if (lane == 0) store_shared(counts + thread_index() / WARP * 4, count);
    sync_block();
    count = 0;
    for (int warp = 0; warp < warps; warp++) count += load_shared<int>(counts + 4 * warp);
    if (count >= params.kept) lowest = trial;
  }
  if (thread_index() == 0) store_global(params.keys + blocks_in_mask(&params), lowest);
}
