/* Where the kernel forms keep int4 values and their scales (form.h draws them). */
#pragma once

#include "core/dtype.h"
#include "two_four/format/form.h"

/* Between an int8 from -8 to 7, as a byte, and its four bits in two's complement. */
HOST_DEVICE uint32_t int4_of_byte(uint32_t byte) { return byte & 15; }
HOST_DEVICE uint32_t byte_of_int4(uint32_t bits) { return (((bits & 15) ^ 8) - 8) & 0xFF; }

/* So that -8 times it is finite too. */
HOST_DEVICE bool is_good_int4_scale(float scale, thin_dtype dtype) {
  const float limit = dtype == THIN_F16 ? 0x1p13F : 0x1p125F;
  return scale > -limit && scale < limit;
}

/* The packed bytes of an int4 weight. */
typedef struct {
  char *data;
  packed_form form;
  int64_t rows, columns, group_size;
} int4_weight;

HOST_DEVICE char *int4_quarter(const int4_weight *w, int64_t row, int64_t column) {
  const int64_t slab = row / SLAB_ROWS * steps_along(w->form, w->columns) + column / W4_COLUMNS;
  return w->data + (4 * slab + row % SLAB_ROWS / 16) * w4_quarter_bytes(w->group_size);
}

HOST_DEVICE char *int4_block(const int4_weight *w, int64_t row, int64_t column) {
  return w->data + (row / PANEL_ROWS * blocks_along(w->columns) + column / BLOCK_COLUMNS) * INT4_BLOCK_BYTES;
}

/* The kept value number `slot` of the 16 in a row's 32 columns from `column`, in nibbles from `data`. */
HOST_DEVICE int64_t int4_value_place(const int4_weight *w, int64_t row, int64_t column, int64_t slot) {
  if (w->form == FORM_PANELS) {
    const int64_t word = PANEL_ROWS * (1 + slot / 8) + row % PANEL_ROWS;
    return 2 * (int4_block(w, row, column) - w->data) + 8 * word + slot % 8;
  }
  const int64_t lane = row % 8 * 4 + slot / 2 % 4, word = 4 * lane + column % W4_COLUMNS / 32;
  return 2 * (int4_quarter(w, row, column) - w->data) + 8 * word + slot % 2 * 4 + row / 8 % 2 * 2 + slot / 8;
}

/* The metadata of a row's 16 columns from `column`. */
HOST_DEVICE uint16_t *int4_metadata(const int4_weight *w, int64_t row, int64_t column) {
  if (w->form == FORM_PANELS)
    return (uint16_t *)int4_block(w, row, column) + row % PANEL_ROWS * 2 + column / 16 % 2;
  const int64_t lane = row % 8 * 4 + column / 16 % 4, word = 2 * lane + column / SLAB_COLUMNS % 2;
  return (uint16_t *)(int4_quarter(w, row, column) + W4_METADATA_AT) + 2 * word + row / 8 % 2;
}

/* The scale of an element, in scales from `data`. */
HOST_DEVICE int64_t int4_scale_place(const int4_weight *w, int scale_bytes, int64_t row, int64_t column) {
  if (w->form == FORM_PANELS) {
    const int64_t line = row / PANEL_ROWS * scales_along(w->columns, w->group_size);
    return int4_panels_bytes(w->rows, w->columns) / scale_bytes +
           (line + scale_number(column, w->group_size)) * PANEL_ROWS + row % PANEL_ROWS;
  }
  const int64_t word = column % W4_COLUMNS / w4_scale_columns(w->group_size) * 8 + row % 8;
  return (int4_quarter(w, row, column) + W4_SCALES_AT - w->data) / 2 + 2 * word + row / 8 % 2;
}

/* Whether a scale of the kernel form starts at this column. */
HOST_DEVICE bool int4_scale_starts(const int4_weight *w, int64_t column) {
  if (w->form != FORM_PANELS) return column % w4_scale_columns(w->group_size) == 0;
  return starts_scale(column, w->columns, w->group_size);
}
