/* What the CPU and the GPU share in building a layout. The steps run in turn, and the lines of one step in
 * any order. */
#pragma once

#include <math.h>

#include "block/format/problems.h"
#include "core/dtype.h"

typedef enum { COUNT_BLOCKS, RANK_LINES, LIST_ROWS, LIST_COLUMNS, LAYOUT_STEPS } layout_step;

enum { LAYOUT_WARPS = 16 }; /* in a block of a GPU */

typedef struct {
  layout_view layout;
  thin_tensor mask;
  thin_tensor starts, columns; /* BSR arrays, if there is no mask */
  layout_step step;
} layout_problem;

HOST_DEVICE int64_t index_at(const thin_tensor *vector, int64_t at) {
  return load_index(vector->data, vector->dtype, at * vector->strides[0]);
}

/* By bisection. A GPU cannot check the arrays, but whatever they hold, this stays inside them and gives every
 * step the same answer. */
HOST_DEVICE bool bsr_keeps(const layout_problem *p, int64_t row, int column) {
  int64_t low = larger(index_at(&p->starts, row), 0),
          high = smaller(index_at(&p->starts, row + 1), p->columns.shape[0]);
  while (low < high) {
    const int64_t middle = low + (high - low) / 2, found = index_at(&p->columns, middle);
    if (found == column) return true;
    low = found < column ? middle + 1 : low;
    high = found < column ? high : middle;
  }
  return false;
}

HOST_DEVICE bool mask_keeps(const layout_problem *p, int side, int batch, int head, int line, int along) {
  int row = side == BY_ROW ? line : along, column = side == BY_ROW ? along : line;
  if (!p->mask.rank) return bsr_keeps(p, layout_line_at(&p->layout, BY_ROW, batch, head, row), column);
  return ((const uint8_t *)p->mask.data)[offset_in(&p->mask, batch, head, row, column)] != 0;
}

/* Among the lines of a head: how many are queued ahead of one, and how many blocks lie in those before it.
 * The latter are fewer than 65,536 lines of at most 65,536. */
typedef struct {
  int32_t rank;
  uint32_t before;
} line_standing;

/* Among every `stride`-th line from `first` on. Longer lines are queued first. */
HOST_DEVICE line_standing compare_lines(const layout_view *layout, int side, int batch, int head, int line,
                                        int first, int stride) {
  const layout_line *lines = layout->lines[side] + layout_line_at(layout, side, batch, head, 0);
  const int count = lines[line].count;
  line_standing standing = {0, 0};
  for (int other = first; other < layout->lengths[side]; other += stride) {
    const int theirs = lines[other].count;
    standing.rank += theirs > count || (theirs == count && other < line);
    standing.before += other < line ? (uint32_t)theirs : 0;
  }
  return standing;
}

/* Until the line is placed, `first` counts from the start of its head. Sums stop just past the largest
 * capacity, so that they cannot overflow. */
HOST_DEVICE void queue_line(const layout_view *layout, int side, int batch, int head, int line,
                            line_standing standing) {
  const int64_t start = layout_line_at(layout, side, batch, head, 0), before = standing.before;
  const int count = layout->lines[side][start + line].count;
  layout_line queued = {line, (int32_t)smaller(before, THIN_MAX_SIZE + 1), count, 0};
  layout->queues[side][start + standing.rank] = queued;
  if (side == BY_ROW && line == layout->lengths[side] - 1)
    layout->head_counts[batch * layout->heads + head] = (int32_t)smaller(before + count, THIN_MAX_SIZE + 1);
}

/* Gives a queued line its entries, or none if its batch entry is over the capacity. */
HOST_DEVICE layout_line place_line(const layout_view *layout, int side, int batch, int head, int rank) {
  const int64_t start = layout_line_at(layout, side, batch, head, 0);
  int64_t before = 0, total = 0;
  for (int other = 0; other < layout->heads; other++) {
    if (other == head) before = total;
    total += layout->head_counts[batch * layout->heads + other];
  }
  layout_line line = layout->queues[side][start + rank];
  if (total <= layout->capacity) {
    line.first += (int32_t)before;
  } else {
    line.first = line.count = 0;
    line.blank = NAN;
  }
  layout->queues[side][start + rank] = layout->lines[side][start + line.index] = line;
  return line;
}
