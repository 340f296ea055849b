/* The two kernel forms of a 2:4 weight. Both take 9/16 of the dense bytes at 16 bits, and pad to whole units
 * with zeros at positions 0 and 1.
 *
 * A group is four dense columns. Its two kept positions make a nibble, the first in the low two bits. */
#pragma once

#include "core/common.h"

enum { PADDING_NIBBLE = 0x4 };

/* Values of thin_packed.form. Change one when its layout changes. */
enum { FORM_SLABS = 0x2401, FORM_PANELS = 0x2402 };

/* ---- GPU: slabs of 64 rows by 64 dense columns, running along the row ----
 *
 * The kept values come first, as 8x8 core matrices: eight row groups, each of four matrices along K. wgmma
 * reads that in place, and ldmatrix or one word a lane makes it an mma fragment. Then comes one word of
 * positions for each thread of a warpgroup. A quarter is the 16 rows that one warp multiplies. */
enum {
  SLAB_ROWS = 64,
  SLAB_COLUMNS = 64,
  CORE_BYTES = 128,
  ROW_GROUP_BYTES = 4 * CORE_BYTES,
  QUARTER_VALUE_BYTES = 2 * ROW_GROUP_BYTES,
  QUARTER_POSITION_BYTES = 128,
  SLAB_VALUE_BYTES = 4 * QUARTER_VALUE_BYTES,
  SLAB_BYTES = SLAB_VALUE_BYTES + 4 * QUARTER_POSITION_BYTES,
};

/* At least one, so that kernels need no case for a weight without columns. */
HOST_DEVICE int64_t slabs_along(int64_t columns) { return larger(1, divide_up(columns, SLAB_COLUMNS)); }

/* ---- CPU: panels of 16 rows, cut into blocks of 32 dense columns ----
 *
 * A block starts with one word of positions for each row. Its 16 slots follow, each one kept value of all 16
 * rows, so that a vector runs down the rows. Slot s belongs to group s / 2, and its position is bits 2s and
 * 2s + 1. */
enum { PANEL_ROWS = 16, BLOCK_COLUMNS = 32, BLOCK_SLOTS = 16, BLOCK_POSITION_BYTES = PANEL_ROWS * 4 };

HOST_DEVICE int64_t blocks_along(int64_t columns) { return larger(1, divide_up(columns, BLOCK_COLUMNS)); }

HOST_DEVICE int64_t block_bytes(int64_t element_bytes) {
  return BLOCK_POSITION_BYTES + element_bytes * BLOCK_SLOTS * PANEL_ROWS;
}
