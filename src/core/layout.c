#include "core/layout.h"

#include <inttypes.h>

#include "core/status.h"

enum { LAYOUT_ALIGNMENT = 16, MAX_LINES = 65536 };

thin_status check_layout_sizes(const thin_layout *layout) {
  const int64_t block = layout->block, *shape = layout->shape;
  if (block != 16 && block != 32 && block != 64 && block != 128)
    return FAIL(THIN_INVALID, "the block size is %" PRId64 "; expected 16, 32, 64 or 128", block);
  if (layout->capacity < 0 || layout->capacity > THIN_MAX_SIZE)
    return FAIL(THIN_INVALID, "the capacity is %" PRId64 "; expected 0 to 2^30", layout->capacity);
  for (int axis = 0; axis < 4; axis++) {
    if (shape[axis] < 1)
      return FAIL(THIN_INVALID, "a layout's sizes must be at least 1, and one is %" PRId64, shape[axis]);
  }
  int64_t lines = larger(shape[2], shape[3]);
  if (lines > MAX_LINES || (double)shape[0] * (double)shape[1] * (double)lines > (double)THIN_MAX_SIZE) {
    return FAIL(THIN_UNSUPPORTED, "a layout has at most %d block rows or columns to a head, and 2^30 in all",
                MAX_LINES);
  }
  if (shape[0] * layout->capacity >> 40)
    return FAIL(THIN_UNSUPPORTED, "a layout has at most 2^40 slots in all");
  return THIN_OK;
}

static void *take(const thin_layout *layout, size_t *used, int64_t count, size_t item_bytes) {
  uintptr_t start = (uintptr_t)layout->data + *used;
  *used += (size_t)round_up(count * (int64_t)item_bytes, LAYOUT_ALIGNMENT);
  return (void *)start;
}

size_t view_layout(const thin_layout *layout, layout_view *view) {
  const int64_t *shape = layout->shape, planes = shape[0] * shape[1];
  *view = (layout_view){.batch = (int)shape[0],
                        .heads = (int)shape[1],
                        .lengths = {(int)shape[2], (int)shape[3]},
                        .capacity = (int)layout->capacity,
                        .block = (int)layout->block};
  size_t used = 0;
  for (int side = BY_ROW; side <= BY_COLUMN; side++) {
    view->lines[side] = take(layout, &used, planes * view->lengths[side], sizeof(layout_line));
    view->queues[side] = take(layout, &used, planes * view->lengths[side], sizeof(layout_line));
    view->entries[side] = take(layout, &used, shape[0] * layout->capacity, sizeof(layout_entry));
  }
  view->head_counts = take(layout, &used, planes, sizeof(int32_t));
  return used;
}

thin_status check_layout(const thin_layout *layout, layout_view *view, thin_tensor *bytes) {
  if (!layout) return FAIL(THIN_INVALID, "layout is null");
  thin_layout given;
  TRY(READ_STRUCT(&given, layout));
  TRY(check_layout_sizes(&given));
  size_t needed = view_layout(&given, view);
  if (!given.data || given.bytes < needed || !is_aligned(given.data, LAYOUT_ALIGNMENT))
    return FAIL(THIN_INVALID, "the layout needs %zu bytes of data, aligned to %d", needed, LAYOUT_ALIGNMENT);
  *bytes = thin_vector(given.data, THIN_U8, (int64_t)needed);
  return THIN_OK;
}

thin_status check_planes(const layout_view *layout, int64_t batch, int64_t heads) {
  if (layout->batch > 1 && batch != layout->batch)
    return FAIL(THIN_INVALID, "the batch is %" PRId64 ", and the layout is for %d", batch, layout->batch);
  if (layout->heads > 1 && heads != layout->heads)
    return FAIL(THIN_INVALID, "there are %" PRId64 " heads, and the layout is for %d", heads, layout->heads);
  if ((double)batch * (double)heads * (double)larger(layout->lengths[0], layout->lengths[1]) >
      (double)THIN_MAX_SIZE)
    return FAIL(THIN_UNSUPPORTED, "the batch and heads have more than 2^30 block rows or columns in all");
  return THIN_OK;
}
