/* The weight of an int4 linear case. Its scales have three bits, so that 16 bits hold every product with a
 * value exactly, and the dense product and the check see the very same numbers. */
#include <stdlib.h>

#include "linear.h"
#include "reference/numbers.h"

enum { DRAWN_ROWS = 257 }; /* the rest repeat them, since drawing takes longer than timing */

static void draw_rows(thin_dtype dtype, int64_t rows, int64_t columns, void *weight, void *scale,
                      int8_t *values) {
  static const uint8_t masks[] = {3, 5, 6, 9, 10, 12};
  uint64_t seed = 1;
  unsigned mask = 0;
  float step = 0;
  for (int64_t at = 0, scales = 0; at < rows * columns; at++) {
    if (at % columns % INT4_GROUP_SIZE == 0) {
      step = (float)(4 + random_below(&seed, 4)) / 16;
      store_float(scale, dtype, scales++, step);
    }
    mask = at % columns % 4 == 0 ? masks[random_below(&seed, 6)] : mask >> 1;
    values[at] = (int8_t)(mask & 1 ? fminf(fmaxf(rintf(3 * random_normal(&seed)), -8), 7) : 0);
    store_float(weight, dtype, at, step * (float)values[at]);
  }
}

thin_status case_int4_weight(bench *run, int64_t rows, int64_t columns, thin_tensor *weight,
                             thin_tensor *values, thin_tensor *scale) {
  *weight = thin_matrix(NULL, run->dtype, rows, columns);
  *values = thin_matrix(NULL, THIN_I8, rows, columns);
  *scale = thin_matrix(NULL, run->dtype, rows, divide_up(columns, INT4_GROUP_SIZE));
  const int64_t drawn = smaller(rows, DRAWN_ROWS), count = drawn * columns;
  float *host = malloc(3 * (size_t)count * sizeof(float) + 1);
  if (!host) return FAIL(THIN_OUT_OF_MEMORY, "there is no memory to draw the weight in");
  draw_rows(run->dtype, drawn, columns, host, host + count, (int8_t *)(host + 2 * count));
  thin_tensor *made[] = {weight, scale, values};
  thin_status status = THIN_OK;
  for (int at = 0; at < 3 && status == THIN_OK; at++)
    status = case_repeating_matrix(run, host + at * count, drawn * made[at]->shape[1], made[at]);
  free(host);
  return status;
}
