/* Building a layout, on any device. The steps run in turn, and the lines of one step in any order. */
#pragma once

#include <math.h>

#include "block/format/problems.h"
#include "core/dtype.h"

typedef enum { COUNT_BLOCKS, RANK_LINES, LIST_ROWS, LIST_COLUMNS, LAYOUT_STEPS } layout_step;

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

HOST_DEVICE void count_blocks(const layout_problem *p, int side, int batch, int head, int line) {
  int count = 0;
  for (int along = 0; along < p->layout.lengths[1 - side]; along++)
    count += mask_keeps(p, side, batch, head, line, along);
  p->layout.lines[side][layout_line_at(&p->layout, side, batch, head, line)].count = count;
}

/* Queues a line behind the longer ones. Until it is listed, `first` counts from the start of its head. Sums
 * stop just past the largest capacity, so that they cannot overflow. */
HOST_DEVICE void rank_line(const layout_view *layout, int side, int batch, int head, int line) {
  const int64_t start = layout_line_at(layout, side, batch, head, 0);
  const layout_line *lines = layout->lines[side] + start;
  int count = lines[line].count, rank = 0;
  int64_t before = 0;
  for (int other = 0; other < layout->lengths[side]; other++) {
    int theirs = lines[other].count;
    rank += theirs > count || (theirs == count && other < line);
    before += other < line ? theirs : 0;
  }
  layout_line queued = {line, (int32_t)smaller(before, THIN_MAX_SIZE + 1), count, 0};
  layout->queues[side][start + rank] = queued;
  if (side == BY_ROW && line == layout->lengths[side] - 1)
    layout->head_counts[batch * layout->heads + head] = (int32_t)smaller(before + count, THIN_MAX_SIZE + 1);
}

HOST_DEVICE void list_line(const layout_problem *p, int side, int batch, int head, int rank) {
  const layout_view *layout = &p->layout;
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

  layout_entry *entries = layout_entries(layout, side, batch);
  for (int along = 0, at = line.first; at < line.first + line.count && along < layout->lengths[1 - side];
       along++) {
    if (!mask_keeps(p, side, batch, head, line.index, along)) continue;
    layout_entry entry = {along, side == BY_ROW ? at : find_slot(layout, batch, head, along, line.index)};
    entries[at++] = entry;
  }
}

/* Each head's rows, and then its columns. */
HOST_DEVICE int64_t layout_items(const layout_view *layout) {
  return (int64_t)layout->batch * layout->heads * (layout->lengths[BY_ROW] + layout->lengths[BY_COLUMN]);
}

HOST_DEVICE void run_layout_step(const layout_problem *p, int64_t item) {
  const int rows = p->layout.lengths[BY_ROW], both = rows + p->layout.lengths[BY_COLUMN];
  const int plane = (int)(item / both), batch = plane / p->layout.heads, head = plane % p->layout.heads;
  const int side = item % both < rows ? BY_ROW : BY_COLUMN, place = (int)(item % both) - side * rows;
  if (p->step == COUNT_BLOCKS) {
    count_blocks(p, side, batch, head, place);
  } else if (p->step == RANK_LINES) {
    rank_line(&p->layout, side, batch, head, place);
  } else if (p->step == (side == BY_ROW ? LIST_ROWS : LIST_COLUMNS)) {
    list_line(p, side, batch, head, place);
  }
}
