/* Random layouts, and packed tensors seen as dense ones without the library's index. */
#pragma once

#include "draws.h"
#include "tensors.h"

typedef struct {
  int64_t block, batch, heads, rows, columns;
  int64_t layout_batch, layout_heads; /* each 1, or the tensors' */
  int percent;                        /* of the blocks that are kept */
  int64_t spare;                      /* capacity beyond the fullest batch entry's blocks */
} layout_case;

typedef struct {
  layout_case shape;
  test_tensor mask;
  thin_layout layout;
  int64_t slots;
} test_layout;

static inline int64_t dense_count(const layout_case *s) {
  return s->batch * s->heads * s->rows * s->columns * s->block * s->block;
}

static inline bool keeps(const test_layout *l, int64_t batch, int64_t block_number) {
  int64_t each = l->mask.count / l->shape.layout_batch;
  return *byte_at(&l->mask, batch % l->shape.layout_batch * each + block_number % each);
}

/* From a mask whose mirror is filled in. */
static inline thin_status build_layout(test_layout *l) {
  const layout_case *s = &l->shape;
  int64_t capacity = 0;
  for (int64_t batch = 0; batch < s->layout_batch; batch++) {
    int64_t count = 0;
    for (int64_t at = 0; at < l->mask.count / s->layout_batch; at++) count += keeps(l, batch, at);
    capacity = larger(capacity, count + s->spare);
  }
  upload(&l->mask);
  l->slots = capacity * s->heads / s->layout_heads;
  l->layout = (thin_layout){.size = sizeof l->layout, .block = s->block, .capacity = capacity};
  CHECK_OK(thin_layout_build(context, &l->mask.view, &l->layout, NULL));
  l->layout.data = descriptor_memory(l->layout.bytes);
  return thin_layout_build(context, &l->mask.view, &l->layout, NULL);
}

/* It has at most this many elements when dense. */
static inline layout_case draw_layout_case(int64_t most_elements) {
  layout_case s = {.block = 16 << larger(0, draw_between(-1, 3))};
  do {
    s.batch = draw_between(1, 3);
    s.heads = draw_between(1, 4);
    s.rows = draw_size(1, 20);
    s.columns = draw_size(1, 40);
  } while (dense_count(&s) > most_elements);
  s.layout_batch = one_in(2) ? 1 : s.batch;
  s.layout_heads = one_in(2) ? 1 : s.heads;
  s.percent = (int)draw_between(30, 110);
  s.spare = one_in(2) ? 0 : draw_between(1, 2);
  return s;
}

/* Where there is room, block row 1 and head 2 are empty. */
static inline test_layout random_mask(layout_case s) {
  test_layout l = {
      s, .mask = make_tensor(THIN_U8, 4, (int64_t[]){s.layout_batch, s.layout_heads, s.rows, s.columns},
                             (arrangement)random_below(&seed, ARRANGEMENTS))};
  for (int64_t at = 0; at < l.mask.count; at++) {
    bool is_empty =
        (s.rows > 2 && at / s.columns % s.rows == 1) || at / s.columns / s.rows % s.layout_heads == 2;
    *byte_at(&l.mask, at) = !is_empty && random_below(&seed, 100) < s.percent ? 1 + at % 2 : 0;
  }
  return l;
}

static inline test_layout random_layout(layout_case shape) {
  test_layout l = random_mask(shape);
  CHECK_OK(build_layout(&l));
  return l;
}

static inline test_tensor make_packed(const test_layout *l, thin_dtype dtype, arrangement how) {
  return make_tensor(dtype, 4, (int64_t[]){l->shape.batch, l->slots, l->shape.block, l->shape.block}, how);
}

/* For each element of the dense [batch, heads, M, N] tensor, its number in the packed one, or -1. */
static inline int64_t *packed_numbers(const test_layout *l) {
  const layout_case *s = &l->shape;
  const int64_t block = s->block, blocks = s->rows * s->columns, width = s->columns * block;
  int64_t *numbers = host_memory((size_t)dense_count(s) * sizeof *numbers);
  for (int64_t batch = 0; batch < s->batch; batch++) {
    for (int64_t at = 0, slot = 0; at < s->heads * blocks; at++) {
      if (s->layout_heads == 1 && at % blocks == 0) slot = at / blocks * l->layout.capacity;
      int64_t corner =
          (batch * s->heads * s->rows + at / s->columns) * block * width + at % s->columns * block;
      bool kept = keeps(l, batch, at);
      for (int64_t each = 0; each < block * block; each++)
        numbers[corner + each / block * width + each % block] =
            kept ? (batch * l->slots + slot) * block * block + each : -1;
      slot += kept;
    }
  }
  return numbers;
}

/* That whatever belongs to no block is zero. */
static inline void check_spare_slots(const test_layout *l, const int64_t *numbers,
                                     const test_tensor *packed) {
  bool *used = host_memory((size_t)packed->count + 1);
  for (int64_t at = 0; at < dense_count(&l->shape); at++) used[numbers[at] + 1] = true;
  for (int64_t at = 0; at < packed->count; at++) CHECK(used[at + 1] || get(packed, at) == 0);
}
