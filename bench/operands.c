/* Device memory for one case. */
#include <stdlib.h>
#include <unistd.h>

#include "linear.h"
#include "reference/numbers.h"

enum {
  POOL_ELEMENTS = 1048573, /* a prime, so that no two rows of a matrix are alike */
  MAX_COPIES = 256,
};

thin_status case_allocate(bench *run, size_t bytes, void **data) {
  /* The kernel would grant a hopeless request, and kill the process once it was used. */
  if (!run->context->cuda && bytes > (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE) / 4) {
    return FAIL(THIN_OUT_OF_MEMORY, "an operand of %zu bytes is over a quarter of this machine's memory",
                bytes);
  }
  void **grown = realloc(run->owned, (run->owned_count + 1) * sizeof *grown);
  if (!grown) return FAIL(THIN_OUT_OF_MEMORY, "out of memory");
  run->owned = grown;
  TRY(device_allocate(run->context, bytes, data));
  run->owned[run->owned_count++] = *data;
  return THIN_OK;
}

void case_release(bench *run) {
  while (run->owned_count > 0) device_free(run->context, run->owned[--run->owned_count]);
}

thin_status case_repeating_matrix(bench *run, const void *elements, int64_t count, thin_tensor *matrix) {
  const size_t element = (size_t)dtype_bytes(matrix->dtype), given = (size_t)count * element;
  const size_t bytes = (size_t)(matrix->shape[0] * matrix->shape[1]) * element;
  TRY(case_allocate(run, bytes, &matrix->data));
  TRY(device_copy(run->context, matrix->data, elements, given));
  for (size_t filled = given; filled < bytes; filled *= 2) {
    const size_t left = bytes - filled;
    TRY(device_copy(run->context, (char *)matrix->data + filled, matrix->data,
                    left < filled ? left : filled));
  }
  return THIN_OK;
}

/* Drawing billions of values would take longer than the benchmark, so a pool of them is repeated. */
thin_status case_grid_matrix(bench *run, int64_t rows, int64_t columns, thin_dtype value_dtype,
                             thin_tensor *matrix) {
  static uint64_t seed = 1;
  static float pool[POOL_ELEMENTS];
  *matrix = thin_matrix(NULL, run->dtype, rows, columns);
  int64_t drawn = smaller(rows * columns, POOL_ELEMENTS);
  for (int64_t at = 0; at < drawn; at++) {
    float value = random_normal(&seed);
    /* The largest numbers of x and a weight can meet. With one sign, they would swamp Hopper's fp8 sums. */
    if (value_dtype && at % smaller(columns, 512) == 0) value = copysignf(INFINITY, value);
    if (value_dtype) value = on_8_bit_grid(value, value_dtype);
    store_float(pool, run->dtype, at, value);
  }
  return case_repeating_matrix(run, pool, drawn, matrix);
}

thin_status case_random_matrix(bench *run, int64_t rows, int64_t columns, thin_tensor *matrix) {
  return case_grid_matrix(run, rows, columns, 0, matrix);
}

int64_t cold_copies(const bench *run, size_t bytes) {
  return smaller(divide_up(4 * (int64_t)run->cache_bytes, (int64_t)bytes), MAX_COPIES);
}

thin_status case_copies(bench *run, const thin_tensor *matrix, void **data, size_t *copy_bytes,
                        int64_t *copies) {
  const int64_t bytes = matrix->shape[0] * matrix->shape[1] * dtype_bytes(matrix->dtype);
  *copies = cold_copies(run, *copy_bytes = (size_t)round_up(bytes, COPY_ALIGNMENT));
  *data = matrix->data;
  if (*copies > 1) TRY(case_allocate(run, (size_t)*copies * *copy_bytes, data));
  for (size_t copy = 0; *copies > 1 && copy < (size_t)*copies; copy++)
    TRY(device_copy(run->context, (char *)*data + copy * *copy_bytes, matrix->data, (size_t)bytes));
  return THIN_OK;
}

thin_status case_layout(bench *run, thin_tensor mask, thin_layout *layout) {
  const size_t bytes = (size_t)(mask.shape[1] * mask.shape[2] * mask.shape[3]);
  const void *kept = mask.data;
  TRY(case_allocate(run, bytes, &mask.data));
  TRY(device_copy(run->context, mask.data, kept, bytes));
  TRY(thin_layout_build(run->context, &mask, layout, NULL));
  TRY(case_allocate(run, layout->bytes, &layout->data));
  return thin_layout_build(run->context, &mask, layout, NULL);
}
