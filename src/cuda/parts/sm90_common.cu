// Kernels that any family's Hopper kernels may run before themselves.
#include "cuda/host/copy_params.h"
#include "cuda/ptx/all.cuh"

// Copies rows of whole 16-byte pieces to another pitch. A warp takes a run of one row.
KERNEL(sm90_realign_rows, copy_params, COPY_THREADS, 1) {
  using piece = packet<uint32_t, 4>;
  constexpr int HELD = COPY_RUN / 8 / WARP;
  allow_next_kernel();
  const int64_t runs = divide_up(params.columns, COPY_RUN);
  const int64_t run = int64_t(block_index()) * (COPY_THREADS / WARP) + thread_index() / WARP,
                row = run / runs;
  const int64_t first = run % runs * COPY_RUN + thread_index() % WARP * 8;
  const int64_t end = row < params.rows ? params.columns : 0;
  wait_for_previous_kernel();
  piece pieces[HELD] = {};
  UNROLL for (int at = 0; at < HELD; at++) {
    const int64_t column = first + at * WARP * 8;
    if (column < end)
      pieces[at] = load_global((const piece *)(params.from + row * params.row_stride + column));
  }
  UNROLL for (int at = 0; at < HELD; at++) {
    const int64_t column = first + at * WARP * 8;
    if (column < end) store_global((piece *)(params.to + row * params.padded_columns + column), pieces[at]);
  }
}
