/* Sparse weights for tests, made without the library's pruning. */
#pragma once

#include "tensors.h"

/* Its lowest bit says whether a column holds a value. Some groups have one non-zero or none. */
static inline unsigned next_two_four_mask(unsigned mask, int64_t column) {
  static const uint8_t masks[16] = {3, 5, 6, 9, 10, 12, 3, 5, 6, 9, 10, 12, 1, 4, 8, 0};
  return column % 4 == 0 ? masks[random_below(&seed, 16)] : mask >> 1;
}

/* Half of the zeros are -0.0. */
static inline test_tensor random_two_four(thin_dtype dtype, int64_t rows, int64_t columns,
                                          arrangement layout) {
  test_tensor weight = make_matrix(dtype, rows, columns, layout);
  float scale = 2 / sqrtf((float)columns + 1); /* results near 1, where activations curve */
  unsigned mask = 0;
  for (int64_t at = 0; at < weight.count; at++) {
    mask = next_two_four_mask(mask, at % columns);
    set(&weight, at, mask & 1 ? scale * random_normal(&seed) : copysignf(0, (float)(at % 2) - 0.5F));
  }
  upload(&weight);
  draw_broadcast(&weight, 1);
  return weight;
}

/* The two calls of a function that packs: one for the size, and one with the memory. Gives the last status.
 */
#define PACK_WITH(function, packed, ...)                   \
  (CHECK_OK(function(context, __VA_ARGS__, packed, NULL)), \
   (packed)->data = descriptor_memory((packed)->bytes), function(context, __VA_ARGS__, packed, NULL))

static inline thin_packed pack(const test_tensor *weight, thin_pattern pattern) {
  thin_packed packed = {.size = sizeof packed, .pattern = pattern};
  CHECK_OK(PACK_WITH(thin_pack, &packed, &weight->view));
  return packed;
}

static inline void check_unpacks_to(const thin_packed *packed, const test_tensor *weight,
                                    arrangement layout) {
  test_tensor back = make_matrix(packed->dtype, packed->rows, packed->columns, layout);
  CHECK_OK(thin_unpack(context, packed, &back.view, NULL));
  download(&back);
  for (int64_t at = 0; at < weight->count; at++) CHECK(is_same(get(&back, at), get(weight, at)));
}
