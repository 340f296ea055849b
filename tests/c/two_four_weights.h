/* 2:4 weights for tests, made without the library's pruning. */
#pragma once

#include "tensors.h"

/* Random positions. Some groups have one non-zero or none, and half of the zeros are -0.0. */
static inline test_tensor random_two_four(thin_dtype dtype, int64_t rows, int64_t columns,
                                          arrangement layout) {
  static const uint8_t masks[16] = {3, 5, 6, 9, 10, 12, 3, 5, 6, 9, 10, 12, 1, 4, 8, 0};
  test_tensor weight = make_matrix(dtype, rows, columns, layout);
  float scale = 2 / sqrtf((float)columns + 1); /* results near 1, where activations curve */
  unsigned mask = 0;
  for (int64_t at = 0; at < weight.count; at++) {
    mask = at % columns % 4 == 0 ? masks[random_below(&seed, 16)] : mask >> 1;
    set(&weight, at, mask & 1 ? scale * random_normal(&seed) : copysignf(0, (float)(at % 2) - 0.5F));
  }
  upload(&weight);
  return weight;
}

static inline thin_packed pack(const test_tensor *weight) {
  thin_packed packed = {.size = sizeof packed, .pattern = THIN_2_4};
  CHECK_OK(thin_pack(context, &weight->view, &packed, NULL));
  packed.data = device_memory(packed.bytes);
  CHECK_OK(thin_pack(context, &weight->view, &packed, NULL));
  return packed;
}
