// Kernels that every family uses.
#include "cuda/host/copy_params.h"
#include "cuda/ptx/all.cuh"

KERNEL(sm80_fence, int, 128, 1) { (void)params; }

// Copies a tile through shared memory, reading along whichever axis is contiguous.
KERNEL(sm80_copy_rows, copy_params, COPY_THREADS, 1) {
  int64_t tiles_across = params.padded_columns / COPY_TILE;
  int64_t first_row = block_index() / tiles_across * COPY_TILE;
  int64_t first_column = block_index() % tiles_across * COPY_TILE;
  auto cell = [](int row, int column) { return shared_base() + (row * (COPY_TILE + 1) + column) * 4; };
  constexpr int PASSES = COPY_TILE * COPY_TILE / COPY_THREADS;

  bool transposed = params.row_stride == 1;
  uint32_t bits[PASSES];
  auto place = [&](int pass, int &row, int &column) {
    int at = pass * COPY_THREADS + thread_index();
    row = transposed ? at % COPY_TILE : at / COPY_TILE;
    column = transposed ? at / COPY_TILE : at % COPY_TILE;
  };
  int row, column;
  UNROLL for (int pass = 0; pass < PASSES; pass++) {
    place(pass, row, column);
    int64_t r = first_row + row, c = first_column + column;
    bool inside = r < params.rows && c < params.columns;
    bits[pass] = inside ? load_global(params.from + r * params.row_stride + c * params.column_stride) : 0;
  }
  UNROLL for (int pass = 0; pass < PASSES; pass++) {
    place(pass, row, column);
    store_shared(cell(row, column), bits[pass]);
  }
  sync_block();

  for (int at = 2 * thread_index(); at < COPY_TILE * COPY_TILE; at += 2 * COPY_THREADS) {
    row = at / COPY_TILE;
    column = at % COPY_TILE;
    if (first_row + row >= params.rows) break;
    uint32_t pair = load_shared<uint32_t>(cell(row, column)) | load_shared<uint32_t>(cell(row, column + 1))
                                                                   << 16;
    store_global((uint32_t *)(params.to + (first_row + row) * params.padded_columns + first_column + column),
                 pair);
  }
}
