/* Zeroing a matrix under a mask of bits: what the CPU and the GPU share. */
#pragma once

#include "core/dtype.h"
#include "core/view.h"

enum {
  MASK_BITS = 8,
  MASKED_PIECE_BYTES = 16,
  MASKED_PIECE_WORDS = MASKED_PIECE_BYTES / 4,
  MASKING_THREADS = 256,
  PIECES_A_THREAD = 4,
  PIECES_A_CHUNK = MASKING_THREADS * PIECES_A_THREAD, /* of one row: a GPU block's work, or a CPU item */
};

typedef struct {
  thin_tensor matrix, mask;
  bool is_aligned; /* so that a whole piece is one load */
} bitmask_problem;

HOST_DEVICE int piece_width(thin_dtype dtype) { return MASKED_PIECE_BYTES / (dtype == THIN_F32 ? 4 : 2); }

HOST_DEVICE int64_t chunks_in_row(const thin_tensor *matrix) {
  return divide_up(matrix->shape[1], (int64_t)piece_width(matrix->dtype) * PIECES_A_CHUNK);
}

/* The lowest bit is that of `column`. */
HOST_DEVICE unsigned bits_from(const bitmask_problem *p, int64_t row, int64_t column) {
  return ((const uint8_t *)p->mask.data)[matrix_offset(&p->mask, row, column / MASK_BITS)] >>
         column % MASK_BITS;
}

/* What to AND a word of a piece with. Unlike a product, that clears NaN too. */
HOST_DEVICE uint32_t kept_of_word(unsigned bits, int word, int width) {
  if (width == MASKED_PIECE_WORDS) return -(uint32_t)((bits & 1U << word) != 0);
  return (bits & 1U << 2 * word ? 0xFFFFU : 0) | (bits & 2U << 2 * word ? 0xFFFF0000U : 0);
}

/* For a piece that is cut short, strided or not aligned. */
HOST_DEVICE void mask_one_by_one(const bitmask_problem *p, int64_t row, int64_t first, int width) {
  for (int64_t column = first; column < smaller(first + width, p->matrix.shape[1]); column++) {
    if (!(bits_from(p, row, column) & 1))
      store_float(p->matrix.data, p->matrix.dtype, matrix_offset(&p->matrix, row, column), 0);
  }
}
