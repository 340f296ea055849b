/* Zeroing a matrix under a mask of bits. Memory bounds it, and a table makes a piece one vector operation. */
#include "prune/format/bitmask.h"

#include <string.h>

#include "core/kernel.h"
#include "cpu/cpu.h"

typedef struct {
  bitmask_problem problem;
  uint32_t kept[1 << MASK_BITS][MASKED_PIECE_WORDS]; /* for each value of a piece's bits */
} masking;

static void mask_chunks(int64_t begin, int64_t end, void *argument) {
  const masking *work = argument;
  const bitmask_problem p = work->problem;
  const int width = piece_width(p.matrix.dtype), size = dtype_bytes(p.matrix.dtype);
  const int64_t chunks = chunks_in_row(&p.matrix), length = (int64_t)width * PIECES_A_CHUNK;
  for (int64_t item = begin; item < end; item++) {
    const int64_t row = item / chunks, stop = smaller((item % chunks + 1) * length, p.matrix.shape[1]);
    char *values = (char *)p.matrix.data + matrix_offset(&p.matrix, row, 0) * size;
    int64_t column = item % chunks * length;
    for (; p.is_aligned && column + width <= stop; column += width) {
      const uint32_t *kept = work->kept[bits_from(&p, row, column)];
      uint32_t piece[MASKED_PIECE_WORDS];
      memcpy(piece, values + column * size, sizeof piece);
      for (int word = 0; word < MASKED_PIECE_WORDS; word++) piece[word] &= kept[word];
      memcpy(values + column * size, piece, sizeof piece);
    }
    mask_one_by_one(&p, row, column, (int)(stop - column));
  }
}

static thin_status launch(const kernel_job *job) {
  masking work = {.problem = *(const bitmask_problem *)job->problem};
  const thin_tensor *matrix = &work.problem.matrix;
  for (unsigned bits = 0; bits < COUNT_OF(work.kept); bits++) {
    for (int word = 0; word < MASKED_PIECE_WORDS; word++)
      work.kept[bits][word] = kept_of_word(bits, word, piece_width(matrix->dtype));
  }
  const double values = (double)matrix->shape[0] * (double)matrix->shape[1];
  cpu_parallel_for(job->context, matrix->shape[0] * chunks_in_row(matrix), values, mask_chunks, &work);
  return THIN_OK;
}

const kernel prune_plain_bitmasks[] = {
    {.name = "plain_apply_mask", .target = TARGET_PLAIN, .dtypes = DTYPES_FLOAT, .launch = launch},
    {0},
};
