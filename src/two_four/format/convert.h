/* Moving a 2:4 weight between its dense, stored and kernel forms, one chunk of a row at a time. The CPU and
 * the GPU run this same code, so they agree bit for bit.
 *
 * Reading a dense group keeps its two largest magnitudes. For a valid weight those are its non-zeros, so
 * pruning is just a conversion from dense to dense that skips the validation. */
#pragma once

#include "quantize/eight_bit.h"
#include "two_four/format/int4.h"

enum { CHUNK_GROUPS = 4, CHUNK_COLUMNS = 4 * CHUNK_GROUPS, CHUNK_VALUES = 2 * CHUNK_GROUPS };

typedef enum { LAYOUT_DENSE, LAYOUT_STORED, LAYOUT_PACKED } weight_layout;

typedef struct {
  weight_layout layout;
  packed_form form; /* when packed */
  thin_dtype dtype; /* when dense. If it is not that of the values, it receives them times their scales. */
  void *data;       /* the dense weight, the stored values or the packed bytes */
  int64_t row_stride, column_stride;
  uint8_t *mask;
  int64_t mask_row_stride, mask_column_stride;
  void *scale; /* with quantised values, unless they are int4 and packed */
  int64_t scale_stride, scale_column_stride;
} weight_view;

typedef struct {
  weight_view from, to;
  int64_t experts, expert_bytes; /* of a stack, whose first expert the other fields describe */
  int64_t rows, columns;
  int64_t padded_rows, chunks_along; /* the extent of `to`, padding included */
  thin_dtype dtype;                  /* of the values; int4 ones travel as int8 */
  int element_bytes;
  int64_t group_size;     /* not zero for int4 */
  thin_dtype scale_dtype; /* likewise */
  bool *leans;            /* on the host. If it is not null, the job only finds this out (leaning.h). */
  uint64_t *first_bad;    /* GPU: receives the lowest encoded_fault */
} conversion;

typedef struct {
  uint32_t values[CHUNK_VALUES];
  uint32_t nibbles;
} chunk;

/* What is wrong with a group. The first five values count its non-zeros, or its mask's bits. */
enum {
  FAULT_VALUE_IN_PADDING = 5,
  FAULT_BITS_IN_PADDING,
  FAULT_NAN_VALUE,
  FAULT_BAD_SCALE,
  FAULT_NOT_INT4,
  FAULT_KINDS
};

#define NO_FAULT UINT64_MAX

HOST_DEVICE uint32_t load_bits(const void *data, int64_t at, int bytes) {
  if (bytes == 1) return ((const uint8_t *)data)[at];
  return bytes == 2 ? ((const uint16_t *)data)[at] : ((const uint32_t *)data)[at];
}

HOST_DEVICE void store_bits(void *data, int64_t at, int bytes, uint32_t bits) {
  if (bytes == 1) {
    ((uint8_t *)data)[at] = (uint8_t)bits;
  } else if (bytes == 2) {
    ((uint16_t *)data)[at] = (uint16_t)bits;
  } else {
    ((uint32_t *)data)[at] = bits;
  }
}

/* Without the sign, bit patterns sort as magnitudes do, with NaN on top. */
HOST_DEVICE uint32_t magnitude_of(const conversion *job, uint32_t bits) {
  if (job->dtype == THIN_I8) return bits < 128 ? bits : 256 - bits;
  return bits & UINT32_MAX >> (33 - 8 * job->element_bytes);
}

HOST_DEVICE int count_of_four_bits(uint32_t bits) {
  return (int)(UINT64_C(0x4332322132212110) >> 4 * bits & 7);
}

/* For a mask with two of four bits set. */
HOST_DEVICE uint32_t nibble_of_mask(uint32_t mask) {
  return (uint32_t)(UINT64_C(0xE0DC009804000) >> 4 * mask & 15);
}

HOST_DEVICE uint32_t position_in(const chunk *kept, int value) { return kept->nibbles >> 2 * value & 3; }

/* Zero past the end of the row. */
HOST_DEVICE uint32_t dense_element(const conversion *job, int64_t row, int64_t column) {
  const weight_view *from = &job->from;
  if (column >= job->columns) return 0;
  return load_bits(from->data, row * from->row_stride + column * from->column_stride, job->element_bytes);
}

HOST_DEVICE uint32_t stored_value(const conversion *job, int64_t row, int64_t value) {
  if (job->group_size) {
    const int64_t at = row * job->from.row_stride + value / 2 * job->from.column_stride;
    return byte_of_int4(load_bits(job->from.data, at, 1) >> value % 2 * 4);
  }
  return load_bits(job->from.data, row * job->from.row_stride + value * job->from.column_stride,
                   job->element_bytes);
}

HOST_DEVICE uint32_t stored_mask(const weight_view *from, int64_t row, int64_t group) {
  return (uint32_t)from->mask[row * from->mask_row_stride + group / 2 * from->mask_column_stride] >>
             group % 2 * 4 &
         15;
}

HOST_DEVICE int4_weight int4_of(const conversion *job, const weight_view *view) {
  const int4_weight weight = {(char *)view->data, view->form, job->rows, job->columns, job->group_size};
  return weight;
}

HOST_DEVICE int scale_bytes(const conversion *job) { return job->scale_dtype == THIN_F32 ? 4 : 2; }

/* Where a view keeps the scale of an int4 element. */
HOST_DEVICE void *int4_scale(const conversion *job, const weight_view *view, int64_t row, int64_t column) {
  if (view->layout == LAYOUT_PACKED) {
    const int4_weight weight = int4_of(job, view);
    return weight.data + int4_scale_place(&weight, scale_bytes(job), row, column) * scale_bytes(job);
  }
  const int64_t at =
      row * view->scale_stride + scale_number(column, job->group_size) * view->scale_column_stride;
  return (char *)view->scale + at * scale_bytes(job);
}

HOST_DEVICE float scale_of(const conversion *job, int64_t row, int64_t column) {
  if (job->group_size) return load_float(int4_scale(job, &job->from, row, column), job->scale_dtype, 0);
  return ((const float *)job->from.scale)[row * job->from.scale_stride];
}

/* Where a kernel form keeps a chunk. */
typedef struct {
  void *values;
  int64_t group_stride, value_stride;
  uint16_t *nibbles;
} chunk_place;

HOST_DEVICE int64_t offset_in(const chunk_place *place, int64_t value) {
  return value / 2 * place->group_stride + value % 2 * place->value_stride;
}

HOST_DEVICE chunk_place place_in_slab(char *slab, packed_form form, int64_t r, int64_t index) {
  int64_t quad = r / 16 * 32 + r % 8 * 4; /* the first of the four threads that hold the row */
  uint16_t *nibbles = (uint16_t *)(slab + VALUE_BYTES_OF(form));
  char *cores = slab + r / 8 * ROW_GROUP_BYTES + r % 8 * 16;
  chunk_place place = {cores + index * CORE_BYTES, 2, 1, nibbles + 2 * (quad + index) + r / 8 % 2};
  if (form == FORM_W8_SLABS) {
    place.values = slab + 16 * quad + 4 * index + 2 * (r / 8 % 2);
    place.group_stride = 16;
  } else if (form == FORM_W8A8_SLABS) {
    place.values = cores + index / 2 * CORE_BYTES + index % 2 * CHUNK_VALUES;
    place.nibbles = nibbles + 4 * (quad + (index & 2) + r / 8 % 2) + index / 4 * 2 + index % 2;
  }
  return place;
}

/* Between a value and what a kernel form holds for it, in either direction. */
HOST_DEVICE uint32_t recode(const conversion *job, const weight_view *view, uint32_t bits) {
  return view->form == FORM_W8_SLABS && job->dtype == THIN_I8 ? to_sign_and_magnitude(bits) : bits;
}

HOST_DEVICE chunk_place place_of(const conversion *job, const weight_view *view, int64_t row, int64_t index) {
  chunk_place place;
  if (view->form != FORM_PANELS) {
    int64_t chunks = SLAB_COLUMNS_OF(view->form) / CHUNK_COLUMNS;
    int64_t number = row / SLAB_ROWS * steps_along(view->form, job->columns) + index / chunks;
    place = place_in_slab((char *)view->data + number * SLAB_BYTES_OF(view->form), view->form,
                          row % SLAB_ROWS, index % chunks);
  } else {
    int64_t r = row % PANEL_ROWS, number = row / PANEL_ROWS * blocks_along(job->columns) + index / 2;
    char *block = (char *)view->data + number * block_bytes(job->element_bytes);
    place.values =
        block + BLOCK_METADATA_BYTES + (index % 2 * CHUNK_VALUES * PANEL_ROWS + r) * job->element_bytes;
    place.value_stride = PANEL_ROWS;
    place.group_stride = 2 * place.value_stride;
    place.nibbles = (uint16_t *)block + 2 * r + index % 2;
  }
  return place;
}

HOST_DEVICE uint32_t keep_largest_two(const conversion *job, int64_t row, int64_t group, uint32_t *kept) {
  uint32_t bits[4], size[4], mask = 0;
  UNROLL for (int at = 0; at < 4; at++) {
    bits[at] = dense_element(job, row, 4 * group + at);
    size[at] = magnitude_of(job, bits[at]);
  }
  UNROLL for (int at = 0; at < 4; at++) {
    int beaten_by = 0;
    UNROLL for (int other = 0; other < 4; other++) beaten_by +=
        other < at ? size[other] >= size[at] : size[other] > size[at];
    mask |= (uint32_t)(beaten_by < 2) << at;
  }
  /* Selecting, not indexing, keeps `bits` in a GPU's registers. */
  uint32_t middle_first = mask & 2 ? bits[1] : bits[2], middle_last = mask & 4 ? bits[2] : bits[1];
  kept[0] = mask & 1 ? bits[0] : middle_first;
  kept[1] = mask & 8 ? bits[3] : middle_last;
  return nibble_of_mask(mask);
}

HOST_DEVICE chunk read_packed_int4(const conversion *job, int64_t row, int64_t index) {
  const int4_weight from = int4_of(job, &job->from);
  chunk kept = {{0}, *int4_metadata(&from, row, index * CHUNK_COLUMNS)};
  const int64_t column = index / 2 * 32;
  UNROLL for (int at = 0; at < CHUNK_VALUES; at++) {
    const int64_t place = int4_value_place(&from, row, column, index % 2 * CHUNK_VALUES + at);
    kept.values[at] = byte_of_int4(load_bits(from.data, place / 2, 1) >> place % 2 * 4 ^ 8);
  }
  return kept;
}

HOST_DEVICE chunk read_chunk(const conversion *job, int64_t row, int64_t index) {
  if (job->from.layout == LAYOUT_PACKED && job->group_size) return read_packed_int4(job, row, index);
  chunk kept = {{0}, 0};
  if (job->from.layout == LAYOUT_PACKED) {
    chunk_place place = place_of(job, &job->from, row, index);
    UNROLL for (int at = 0; at < CHUNK_VALUES; at++) {
      kept.values[at] =
          recode(job, &job->from, load_bits(place.values, offset_in(&place, at), job->element_bytes));
    }
    kept.nibbles = *place.nibbles;
    return kept;
  }
  UNROLL for (int64_t at = 0; at < CHUNK_GROUPS; at++) {
    int64_t group = index * CHUNK_GROUPS + at;
    uint32_t nibble;
    if (row >= job->rows || 4 * group >= job->columns) {
      nibble = PADDING_NIBBLE;
    } else if (job->from.layout == LAYOUT_DENSE) {
      nibble = keep_largest_two(job, row, group, &kept.values[2 * at]);
    } else {
      nibble = nibble_of_mask(stored_mask(&job->from, row, group));
      kept.values[2 * at] = stored_value(job, row, 2 * group);
      kept.values[2 * at + 1] = stored_value(job, row, 2 * group + 1);
    }
    kept.nibbles |= nibble << 4 * at;
  }
  return kept;
}

HOST_DEVICE void write_dense(const conversion *job, int64_t row, int64_t index, const chunk *kept) {
  const bool is_scaled = job->to.dtype != job->dtype;
  const float scale = is_scaled ? scale_of(job, row, index * CHUNK_COLUMNS) : 1;
  UNROLL for (int at = 0; at < CHUNK_COLUMNS; at++) {
    int64_t column = index * CHUNK_COLUMNS + at;
    int first = at / 4 * 2;
    uint32_t bits = position_in(kept, first) == (uint32_t)at % 4 ? kept->values[first] : 0;
    if (position_in(kept, first + 1) == (uint32_t)at % 4) bits = kept->values[first + 1];
    if (column >= job->columns) continue;
    int64_t to = row * job->to.row_stride + column * job->to.column_stride;
    if (is_scaled) {
      store_float(job->to.data, job->to.dtype, to, byte_to_float((uint8_t)bits, job->dtype) * scale);
    } else {
      store_bits(job->to.data, to, job->element_bytes, bits);
    }
  }
}

HOST_DEVICE void write_stored(const conversion *job, int64_t row, int64_t index, const chunk *kept) {
  const weight_view *to = &job->to;
  uint32_t mask = 0;
  UNROLL for (int at = 0; at < CHUNK_VALUES; at++) {
    int64_t value = index * CHUNK_VALUES + at;
    if (value / 2 * 4 >= job->columns) continue;
    if (!job->group_size) {
      store_bits(to->data, row * to->row_stride + value * to->column_stride, job->element_bytes,
                 kept->values[at]);
    } else if (at % 2 == 0) {
      store_bits(to->data, row * to->row_stride + value / 2 * to->column_stride, 1,
                 int4_of_byte(kept->values[at]) | int4_of_byte(kept->values[at + 1]) << 4);
    }
    mask |= 1U << ((uint32_t)at / 2 * 4 + position_in(kept, at));
  }
  for (int64_t byte = 2 * index; byte < 2 * index + 2 && 8 * byte < job->columns; byte++, mask >>= 8) {
    to->mask[row * to->mask_row_stride + byte * to->mask_column_stride] = (uint8_t)mask;
  }
}

/* In a slab, two chunks share their bytes, so this writes both. */
HOST_DEVICE void write_packed_int4(const conversion *job, int64_t row, int64_t index) {
  const int4_weight to = int4_of(job, &job->to);
  const int64_t column = index * CHUNK_COLUMNS;
  for (int64_t half = 0; half < 2; half++) {
    const chunk kept = read_chunk(job, row, index + half);
    *int4_metadata(&to, row, column + half * CHUNK_COLUMNS) = (uint16_t)kept.nibbles;
    UNROLL for (int at = 0; at < CHUNK_VALUES; at++) {
      const int64_t place = int4_value_place(&to, row, column, half * CHUNK_VALUES + at);
      const uint32_t bits = int4_of_byte(kept.values[at]) ^ 8;
      store_bits(to.data, place / 2, 1, place % 2 ? load_bits(to.data, place / 2, 1) | bits << 4 : bits);
    }
  }
}

/* Copies the scale that starts with this chunk, if one does. Those of padding are zero. */
HOST_DEVICE void convert_scale(const conversion *job, int64_t row, int64_t index) {
  const int64_t column = index * CHUNK_COLUMNS;
  if (!job->group_size) {
    if (job->to.scale && index == 0 && row < job->rows)
      ((float *)job->to.scale)[row * job->to.scale_stride] = scale_of(job, row, 0);
    return;
  }
  const int4_weight to = int4_of(job, &job->to);
  if (job->to.layout == LAYOUT_PACKED
          ? !int4_scale_starts(&to, column)
          : !job->to.scale || !starts_scale(column, job->columns, job->group_size)) {
    return;
  }
  const bool exists =
      row < job->rows && scale_number(column, job->group_size) < scales_along(job->columns, job->group_size);
  store_bits(int4_scale(job, &job->to, row, column), 0, scale_bytes(job),
             exists ? load_bits(int4_scale(job, &job->from, row, column), 0, scale_bytes(job)) : 0);
}

HOST_DEVICE void convert_chunk(const conversion *job, int64_t row, int64_t index) {
  convert_scale(job, row, index);
  if (job->to.layout == LAYOUT_PACKED && job->group_size) {
    if (index % 2 == 0) write_packed_int4(job, row, index);
    return;
  }
  chunk kept = read_chunk(job, row, index);
  if (job->to.layout == LAYOUT_DENSE) {
    write_dense(job, row, index, &kept);
  } else if (job->to.layout == LAYOUT_STORED) {
    write_stored(job, row, index, &kept);
  } else {
    chunk_place place = place_of(job, &job->to, row, index);
    UNROLL for (int at = 0; at < CHUNK_VALUES; at++) {
      store_bits(place.values, offset_in(&place, at), job->element_bytes,
                 recode(job, &job->to, kept.values[at]));
    }
    *place.nibbles = (uint16_t)kept.nibbles;
  }
}

/* Groups are validated in pairs, since a mask byte holds two. A group answers for a scale that starts with
 * it. */
HOST_DEVICE int64_t groups_to_validate(const conversion *job) {
  return larger(1, 2 * divide_up(job->columns, 8));
}

HOST_DEVICE bool starts_bad_scale(const conversion *job, int64_t row, int64_t column) {
  if (!job->group_size)
    return column == 0 && job->from.scale && magnitude_bits(scale_of(job, row, 0)) >= 0x7F800000;
  return starts_scale(column, job->columns, job->group_size) &&
         !is_good_int4_scale(scale_of(job, row, column), job->scale_dtype);
}

/* Negative for a good group. */
HOST_DEVICE int fault_of_group(const conversion *job, int64_t row, int64_t group) {
  if (starts_bad_scale(job, row, 4 * group)) return FAULT_BAD_SCALE;
  if (job->columns == 0) return -1;
  if (job->from.layout == LAYOUT_DENSE) {
    int count = 0;
    UNROLL for (int at = 0; at < 4; at++) {
      uint32_t bits = dense_element(job, row, 4 * group + at), size = magnitude_of(job, bits);
      if (job->group_size && bits != byte_of_int4(bits)) return FAULT_NOT_INT4;
      if (job->dtype == THIN_F8_E4M3 && size == E4M3_NAN) return FAULT_NAN_VALUE;
      count += size != 0;
    }
    return count > 2 ? count : -1;
  }
  uint32_t mask = stored_mask(&job->from, row, group);
  if (4 * group >= job->columns) return mask ? FAULT_BITS_IN_PADDING : -1;
  if (count_of_four_bits(mask) != 2) return count_of_four_bits(mask);
  for (int at = 0; at < 2; at++) {
    bool is_padding = 4 * group + (nibble_of_mask(mask) >> 2 * at & 3) >= job->columns;
    uint32_t size = magnitude_of(job, stored_value(job, row, 2 * group + at));
    if (is_padding && size) return FAULT_VALUE_IN_PADDING;
    if (job->dtype == THIN_F8_E4M3 && size == E4M3_NAN) return FAULT_NAN_VALUE;
  }
  return -1;
}

/* One number that says where and what the fault is, lower for earlier groups; or NO_FAULT. */
HOST_DEVICE uint64_t encoded_fault(const conversion *job, int64_t row, int64_t group) {
  int fault = fault_of_group(job, row, group);
  return fault < 0 ? NO_FAULT : (uint64_t)((row * groups_to_validate(job) + group) * FAULT_KINDS + fault);
}
