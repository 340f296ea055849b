/* The kernel forms of a 2:4 weight. They take nine bits a weight with 16-bit values and five with 8-bit
 * ones, and pad to whole units with zeros at indices 0 and 1. An 8-bit weight's fp32 scales, one for each
 * row, follow its last unit. int4 values take three bits a weight, and their scales up to half a bit more.
 *
 * A group is four dense columns. Its metadata is a nibble: the 2-bit indices of its two kept values, the
 * first in the low bits. */
#pragma once

#include "core/common.h"
#include "thinmat.h"

enum { PADDING_NIBBLE = 0x4 };

/* Values of thin_packed.form. Change one when its layout changes. */
typedef enum {
  FORM_SLABS = 0x2401,
  FORM_PANELS = 0x2402,
  FORM_W8_SLABS = 0x2405,
  FORM_W8A8_SLABS = 0x2404,
  FORM_W4_SLABS = 0x2406,
} packed_form;

/* Added to FORM_W8A8_SLABS for an fp8 weight with a row that leans to one sign (leaning.h). The bytes are the
 * same, but it needs a kernel that promotes its sums. */
enum { FORM_LEANS = 0x10000 };

/* ---- GPU: slabs of 64 rows by 64 dense columns, running along the row ----
 *
 * The kept values come first, as 8x8 core matrices: eight row groups, each of four matrices along K. wgmma
 * reads that in place, and ldmatrix or one word a lane makes it an mma fragment. Then comes one word of
 * metadata for each thread of a warpgroup. A quarter is the 16 rows that one warp multiplies.
 *
 *                 32 kept values along K
 *              +------+------+------+------+
 *   rows 0-7   |    0 |  128 |  256 |  384 |  \  quarter 0     A cell is a core matrix of 8 rows
 *   rows 8-15  |  512 |  640 |  768 |  896 |  /                by 16 bytes, and shows its offset.
 *      ...
 *   rows 56-63 | 3584 | 3712 | 3840 | 3968 |
 *              +------+------+------+------+
 *   metadata     4096 + 4 * thread */
enum {
  SLAB_ROWS = 64,
  SLAB_COLUMNS = 64,
  CORE_BYTES = 128,
  ROW_GROUP_BYTES = 4 * CORE_BYTES,
  QUARTER_VALUE_BYTES = 2 * ROW_GROUP_BYTES,
  QUARTER_METADATA_BYTES = 128,
  SLAB_VALUE_BYTES = 4 * QUARTER_VALUE_BYTES,
  SLAB_BYTES = SLAB_VALUE_BYTES + 4 * QUARTER_METADATA_BYTES,
};

/* 8-bit values make two more kinds of slab.
 *
 * A W8A8 slab meets an 8-bit x. The same core matrices then cover 128 columns, and a thread has two words of
 * metadata. A W8 slab is widened in registers to meet a 16-bit x. It has the columns and metadata of a
 * 16-bit slab, but each thread's 16 values lie together, in the order of its fragments, and an int8 value is
 * recoded by to_sign_and_magnitude. */
#define METADATA_WORDS_OF(form) ((form) == FORM_W8A8_SLABS || (form) == FORM_W4_SLABS ? 2 : 1)
#define SLAB_COLUMNS_OF(form) (SLAB_COLUMNS * METADATA_WORDS_OF(form))
#define VALUE_BYTES_OF(form) (SLAB_VALUE_BYTES / ((form) == FORM_W8_SLABS || (form) == FORM_W4_SLABS ? 2 : 1))
#define SLAB_BYTES_OF(form)                            \
  ((form) == FORM_W4_SLABS ? 4 * W4_MOST_QUARTER_BYTES \
                           : VALUE_BYTES_OF(form) + 4 * QUARTER_METADATA_BYTES * METADATA_WORDS_OF(form))

/* A W4 slab holds int4 values for 128 columns, with their scales. Its size depends on how many those are, so
 * SLAB_BYTES_OF is only the most that it takes. Its quarters lie one after another, each of:
 *
 *   values     [32 lanes][4 words]    A word is the fragment for 32 columns. Register i's two values, plus 8,
 *                                     are the nibbles at bit 8 * (i % 2) + 4 * (i / 2) of its halves.
 *   metadata   [32 lanes][2 words]    Each as in a 16-bit slab.
 *   scales     [1, 2 or 4][8 words]   Word g is for rows g and g + 8. A row's only scale is in all slabs. */
enum {
  W4_COLUMNS = 2 * SLAB_COLUMNS,
  W4_METADATA_AT = 512,
  W4_SCALES_AT = W4_METADATA_AT + 2 * QUARTER_METADATA_BYTES,
  W4_SCALE_BYTES = 32,
  W4_MOST_QUARTER_BYTES = W4_SCALES_AT + 4 * W4_SCALE_BYTES,
};

HOST_DEVICE int64_t w4_scale_columns(int64_t group_size) {
  return group_size == THIN_WHOLE_ROW ? (int64_t)W4_COLUMNS : group_size;
}

HOST_DEVICE int64_t w4_quarter_bytes(int64_t group_size) {
  return W4_SCALES_AT + W4_COLUMNS / w4_scale_columns(group_size) * W4_SCALE_BYTES;
}

/* An int4 row's scales: how many there are, which one a column has, and whether it is the first to have it.
 */
HOST_DEVICE int64_t scales_along(int64_t columns, int64_t group_size) {
  return group_size == THIN_WHOLE_ROW ? 1 : divide_up(columns, group_size);
}

HOST_DEVICE int64_t scale_number(int64_t column, int64_t group_size) {
  return group_size == THIN_WHOLE_ROW ? 0 : column / group_size;
}

HOST_DEVICE bool starts_scale(int64_t column, int64_t columns, int64_t group_size) {
  return group_size == THIN_WHOLE_ROW ? column == 0 : column < columns && column % group_size == 0;
}

/* At least one, so that kernels need no case for a weight without columns. W8 slabs are so small that a stage
 * may take two, so their number is even. */
HOST_DEVICE int64_t steps_along(packed_form form, int64_t columns) {
  const int64_t steps = larger(1, divide_up(columns, (int64_t)SLAB_COLUMNS_OF(form)));
  return form == FORM_W8_SLABS ? round_up(steps, 2) : steps;
}

HOST_DEVICE int64_t slabs_along(int64_t columns) { return steps_along(FORM_SLABS, columns); }

/* Gives a sign and a magnitude m such that the int8 value is +-(m + 1/2) - 1/2. It is its own inverse. */
HOST_DEVICE uint32_t to_sign_and_magnitude(uint32_t byte) { return byte & 0x80 ? byte ^ 0x7F : byte; }

/* ---- CPU: panels of 16 rows, cut into blocks of 32 dense columns ----
 *
 * A block starts with one word of metadata for each row. Its 16 slots follow, each one kept value of all 16
 * rows, so that a vector runs down the rows. Slot s belongs to group s / 2, and its index is bits 2s and
 * 2s + 1. */
enum { PANEL_ROWS = 16, BLOCK_COLUMNS = 32, BLOCK_SLOTS = 16, BLOCK_METADATA_BYTES = PANEL_ROWS * 4 };

HOST_DEVICE int64_t blocks_along(int64_t columns) { return larger(1, divide_up(columns, BLOCK_COLUMNS)); }

HOST_DEVICE int64_t block_bytes(int64_t element_bytes) {
  return BLOCK_METADATA_BYTES + element_bytes * BLOCK_SLOTS * PANEL_ROWS;
}

/* With int4 values, two more words for each row follow the metadata, with the slots plus 8 from the low bits
 * up. The scales follow the last panel, as [panel][scale][row]. */
enum { INT4_BLOCK_BYTES = 3 * BLOCK_METADATA_BYTES };

HOST_DEVICE int64_t int4_panels_bytes(int64_t rows, int64_t columns) {
  return divide_up(rows, PANEL_ROWS) * blocks_along(columns) * INT4_BLOCK_BYTES;
}

HOST_DEVICE int64_t int4_bytes(packed_form form, int64_t rows, int64_t columns, int64_t group_size,
                               int64_t scale_bytes) {
  if (form == FORM_W4_SLABS)
    return divide_up(rows, SLAB_ROWS) * steps_along(form, columns) * 4 * w4_quarter_bytes(group_size);
  return int4_panels_bytes(rows, columns) +
         round_up(rows, PANEL_ROWS) * scales_along(columns, group_size) * scale_bytes;
}

/* The bytes of all units, which is where an 8-bit weight's scales start. */
HOST_DEVICE int64_t units_bytes(packed_form form, int64_t rows, int64_t columns, int64_t element_bytes) {
  if (form == FORM_PANELS) {
    return divide_up(rows, PANEL_ROWS) * blocks_along(columns) * block_bytes(element_bytes);
  }
  return divide_up(rows, SLAB_ROWS) * steps_along(form, columns) * SLAB_BYTES_OF(form);
}
