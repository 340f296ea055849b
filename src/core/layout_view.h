/* A block layout, as kernels on any device read it. A line is a block row or a block column. */
#pragma once

#include "core/common.h"

typedef enum { BY_ROW, BY_COLUMN } layout_side;

enum { MAX_BLOCK = 128 };

/* One block of a line. `index` is its place along the line, and rises from entry to entry. */
typedef struct __attribute__((aligned(8))) {
  int32_t index, slot;
} layout_entry;

typedef struct __attribute__((aligned(16))) {
  int32_t index;        /* in its head */
  int32_t first, count; /* of its entries */
  float blank;          /* what every sum starts from: zero, or NaN if the mask did not fit the capacity */
} layout_line;

typedef struct {
  layout_line *lines[2];    /* for each side: [batch][heads][length] */
  layout_line *queues[2];   /* the same with each head's longest first, so that those do not end last */
  layout_entry *entries[2]; /* [batch][capacity] */
  int32_t *head_counts;     /* [batch][heads] */
  int32_t batch, heads, lengths[2], capacity, block;
} layout_view;

/* A line of one batch entry and head of a tensor. */
typedef struct {
  const layout_entry *entries;
  int32_t index, count;
  int32_t slot_base; /* to add to its entries' slots */
  float blank;
} line_work;

HOST_DEVICE int64_t layout_line_at(const layout_view *layout, int side, int batch, int head, int place) {
  int64_t plane = (int64_t)(layout->batch > 1 ? batch : 0) * layout->heads + (layout->heads > 1 ? head : 0);
  return plane * layout->lengths[side] + place;
}

HOST_DEVICE layout_entry *layout_entries(const layout_view *layout, int side, int batch) {
  return layout->entries[side] + (int64_t)(layout->batch > 1 ? batch : 0) * layout->capacity;
}

HOST_DEVICE int layout_slot_base(const layout_view *layout, int head) {
  return layout->heads > 1 ? 0 : head * layout->capacity;
}

/* The line at `rank` in the work order. */
HOST_DEVICE line_work layout_work(const layout_view *layout, int side, int batch, int head, int rank) {
  layout_line line = layout->queues[side][layout_line_at(layout, side, batch, head, rank)];
  line_work work = {layout_entries(layout, side, batch) + line.first, line.index, line.count,
                    layout_slot_base(layout, head), line.blank};
  return work;
}

/* Of a listed row's first block from `column` on, which it must have. By bisection. */
HOST_DEVICE int find_slot(const layout_view *layout, int batch, int head, int row, int column) {
  const layout_line line = layout->lines[BY_ROW][layout_line_at(layout, BY_ROW, batch, head, row)];
  const layout_entry *entries = layout_entries(layout, BY_ROW, batch);
  int low = line.first, high = line.first + line.count - 1;
  while (low < high) {
    int middle = low + (high - low) / 2;
    if (entries[middle].index < column) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

/* The slots from `begin` up to `end` hold no block. */
typedef struct {
  int32_t begin, end;
  float blank;
} spare_slots;

/* Those that follow a head's blocks. */
HOST_DEVICE spare_slots layout_spare_slots(const layout_view *layout, int batch, int head) {
  spare_slots spare = {0, 0, 0};
  if (head < layout->heads - 1) return spare;
  layout_line last =
      layout->lines[BY_ROW][layout_line_at(layout, BY_ROW, batch, head, layout->lengths[BY_ROW] - 1)];
  spare.begin = layout_slot_base(layout, head) + last.first + last.count;
  spare.end = layout_slot_base(layout, head) + layout->capacity;
  spare.blank = last.blank;
  return spare;
}
