// Validation and conversion of 2:4 weights. A thread takes one group or chunk at a time.
#include "cuda/ptx/all.cuh"
#include "two_four/format/convert.h"
#include "two_four/format/leaning.h"

template <class Visit>
DEVICE void for_each_cell(int64_t rows, int64_t columns, Visit visit) {
  int64_t stride = int64_t(grid_blocks()) * block_threads();
  for (int64_t at = int64_t(block_index()) * block_threads() + thread_index(); at < rows * columns;
       at += stride) {
    if (!visit(at / columns, at % columns)) return;
  }
}

KERNEL(sm80_two_four_validate, conversion, 256, 1) {
  for_each_cell(params.rows, groups_to_validate(&params), [&](int64_t row, int64_t group) {
    uint64_t first_fault = encoded_fault(&params, row, group);
    if (first_fault != NO_FAULT) atomic_min(params.first_bad, first_fault);
    return first_fault == NO_FAULT;
  });
}

KERNEL(sm80_two_four_convert, conversion, 256, 1) {
  for_each_cell(params.padded_rows, params.chunks_along, [&](int64_t row, int64_t index) {
    convert_chunk(&params, row, index);
    return true;
  });
}

// A warp takes a row. Its running sums count, since the tensor cores meet each of them on the way.
KERNEL(sm80_two_four_find_leaning, conversion, 256, 1) {
  const int lane = thread_index() % WARP;
  for_each_cell(params.rows, WARP, [&](int64_t row, int64_t) {
    row_balance own = {}, widest = {};
    for (int64_t first = 0; first < params.chunks_along; first += WARP) {
      const chunk kept = read_chunk(&params, row, first + lane);
      add_to_balance(&own, &kept);
      UNROLL for (int kind = 0; kind < 2; kind++) {
        float sum = own.sums[kind], squares = own.squares[kind];
        UNROLL for (int flip = 1; flip < WARP; flip *= 2) {
          sum += shuffle(sum, lane ^ flip);
          squares += shuffle(squares, lane ^ flip);
        }
        widest.sums[kind] = fmaxf(widest.sums[kind], fabsf(sum));
        widest.squares[kind] = squares;
      }
    }
    if (lane == 0 && leans(&widest)) atomic_min(params.first_bad, row);
    return true;
  });
}
