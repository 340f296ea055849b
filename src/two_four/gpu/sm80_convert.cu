// Validation and conversion of 2:4 weights. A thread takes one group or chunk at a time.
#include "cuda/ptx/all.cuh"
#include "two_four/format/convert.h"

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
