// One step of building a layout, with a thread for each line.
#include "block/format/layout_steps.h"
#include "cuda/ptx/all.cuh"

KERNEL(sm80_block_layout, layout_problem, 256, 1) {
  const int64_t stride = int64_t(grid_blocks()) * block_threads();
  for (int64_t item = block_index() * block_threads() + thread_index(); item < layout_items(&params.layout);
       item += stride)
    run_layout_step(&params, item);
}
