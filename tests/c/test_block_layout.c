/* The index that thin_layout_build makes, against its mask. */
#include "block_layouts.h"
#include "core/layout.h"
#include "reference/device_memory.h"

/* Each line of a plane comes once, the longest first, and lists its blocks with their slots. */
static void check_lines(const test_layout *l, const layout_view *view, int side, int batch, int head,
                        const int64_t *slots) {
  const layout_case *s = &l->shape;
  bool *seen = host_memory((size_t)view->lengths[side]);
  for (int rank = 0, longest = view->lengths[!side]; rank < view->lengths[side]; rank++) {
    const line_work line = layout_work(view, side, batch, head, rank);
    CHECK(line.count <= longest && line.index >= 0 && line.index < view->lengths[side] && !seen[line.index]);
    longest = line.count;
    seen[line.index] = true;
    int count = 0;
    for (int place = 0; place < view->lengths[!side]; place++) {
      const int64_t row = side == BY_ROW ? line.index : place, column = side == BY_ROW ? place : line.index;
      const int64_t number = (head * s->rows + row) * s->columns + column;
      if (!keeps(l, batch, number)) continue;
      CHECK(count < line.count && line.entries[count].index == place);
      CHECK(line.entries[count++].slot == slots[number]);
    }
    CHECK(count == line.count && line.blank == 0);
  }
}

static void check_index(const test_layout *l) {
  thin_layout copy = l->layout;
  copy.data = host_memory(copy.bytes);
  CHECK_OK(device_copy(context, copy.data, l->layout.data, copy.bytes));
  layout_view view;
  view_layout(&copy, &view);
  const int64_t blocks = l->mask.count / view.batch;
  int64_t *slots = host_memory((size_t)blocks * sizeof *slots);
  for (int batch = 0; batch < view.batch; batch++) {
    for (int64_t at = 1; at < blocks; at++) slots[at] = slots[at - 1] + keeps(l, batch, at - 1);
    for (int at = 0; at < 2 * view.heads; at++) check_lines(l, &view, at % 2, batch, at / 2, slots);
  }
}

TEST(block_layout_queues_the_longest_lines_first, ANYWHERE) {
  const test_layout l = random_layout((layout_case){16, 2, 3, 9, 14, 2, 3, 40, 0});
  check_index(&l);
}

/* A GPU's warp reads 1,024 columns of a row at a time, and its block 512 rows of a column. */
TEST(block_layout_with_long_lines, ANYWHERE) {
  const test_layout wide = random_layout((layout_case){16, 1, 2, 3, 1025, 1, 2, 90, 0});
  check_index(&wide);
  const test_layout tall = random_layout((layout_case){16, 1, 1, 545, 33, 1, 1, 30, 0});
  check_index(&tall);
}

PROPERTY_TEST(block_layout_property, 6) {
  layout_case shape = draw_layout_case(1 << 20);
  shape.rows = draw_size(1, 70);
  shape.columns = draw_size(1, 70);
  test_layout l = random_mask(shape);
  draw_broadcast(&l.mask, 4);
  CHECK_OK(build_layout(&l));
  check_index(&l);
}

PROPERTY_TEST(block_layout_from_bsr_property, 6) {
  test_layout l = random_mask(draw_layout_case(1 << 20));
  CHECK_OK(build_layout(&l));
  const int64_t width = l.shape.columns;
  const thin_dtype dtype = one_in(2) ? THIN_I32 : THIN_I64;
  int64_t blocks = 0;
  for (int64_t at = 0; at < l.mask.count; at++) blocks += *byte_at(&l.mask, at) != 0;
  test_tensor starts = make_vector(dtype, l.mask.count / width + 1, PLAIN),
              columns = make_vector(dtype, blocks, PLAIN);
  for (int64_t at = 0, kept = 0; at <= l.mask.count; at++) {
    if (at % width == 0) store_index(byte_at(&starts, at / width), dtype, 0, kept);
    if (at < l.mask.count && *byte_at(&l.mask, at))
      store_index(byte_at(&columns, kept++), dtype, 0, at % width);
  }
  upload(&starts);
  upload(&columns);
  l.layout.data = descriptor_memory(l.layout.bytes);
  CHECK_OK(thin_layout_from_bsr(context, &starts.view, &columns.view, &l.layout, NULL));
  check_index(&l);

  store_index(byte_at(&starts, random_below(&seed, starts.count)), dtype, 0, one_in(2) ? -5 : blocks + 9999);
  upload(&starts);
  CHECK(thin_layout_from_bsr(context, &starts.view, &columns.view, &l.layout, NULL) ==
        (on_gpu() ? THIN_OK : THIN_INVALID));
}
