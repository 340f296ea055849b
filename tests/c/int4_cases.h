/* int4 weights for tests, made without the library's conversions. */
#pragma once

#include "weights.h"

static const int64_t group_sizes[] = {32, 64, 128, THIN_WHOLE_ROW};

static inline int64_t scales_in_row(int64_t columns, int64_t group_size) {
  return group_size < 0 ? 1 : (columns + group_size - 1) / group_size;
}

/* 2:4, with every value from -8 to 7. */
static inline test_tensor random_int4_values(int64_t rows, int64_t columns, arrangement layout) {
  test_tensor values = make_matrix(THIN_I8, rows, columns, layout);
  unsigned mask = 0;
  for (int64_t at = 0; at < values.count; at++) {
    mask = next_two_four_mask(mask, at % columns);
    *byte_at(&values, at) = (uint8_t)(mask & 1 ? random_below(&seed, 16) - 8 : 0);
  }
  upload(&values);
  draw_broadcast(&values, 1);
  return values;
}

/* Of either sign, and such that results are near 1. */
static inline test_tensor random_int4_scales(thin_dtype dtype, int64_t rows, int64_t columns,
                                             int64_t group_size, arrangement layout) {
  test_tensor scale = make_matrix(dtype, rows, scales_in_row(columns, group_size), layout);
  fill_normal(&scale, 0.4F / sqrtf((float)columns + 1));
  draw_broadcast(&scale, 2);
  return scale;
}

/* Element `at` of the weight, not rounded. */
static inline double int4_element(const test_tensor *values, const test_tensor *scale, int64_t group_size,
                                  int64_t at) {
  const int64_t columns = values->view.shape[1], group = group_size < 0 ? 0 : at % columns / group_size;
  return (int8_t)*byte_at(values, at) * (double)get(scale, at / columns * scale->view.shape[1] + group);
}

static inline thin_packed int4_descriptor(thin_dtype dtype, int64_t group_size) {
  return (thin_packed){
      .size = sizeof(thin_packed), .pattern = THIN_2_4, .dtype = dtype, .group_size = group_size};
}

static inline thin_packed pack_int4(const test_tensor *values, const test_tensor *scale, int64_t group_size) {
  thin_packed packed = int4_descriptor(scale->view.dtype, group_size);
  CHECK_OK(PACK_WITH(thin_pack_quantized, &packed, &values->view, &scale->view));
  return packed;
}
