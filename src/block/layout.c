/* thin_layout_build and thin_layout_from_bsr: check, choose, launch. */
#include <inttypes.h>

#include "block/block.h"
#include "block/format/layout_steps.h"
#include "core/dtype.h"
#include "core/status.h"
#include "core/tensor.h"
#include "cpu/cpu.h"
#include "cuda/host/launch.h"

enum { BLOCKS_PER_SM = 2 };

static thin_status check_capacity(const layout_problem *p) {
  const layout_view *layout = &p->layout;
  for (int batch = 0; batch < layout->batch; batch++) {
    int64_t count = 0;
    for (int line = 0; line < layout->heads * layout->lengths[BY_ROW]; line++) {
      int head = line / layout->lengths[BY_ROW], row = line % layout->lengths[BY_ROW];
      for (int column = 0; column < layout->lengths[BY_COLUMN]; column++)
        count += mask_keeps(p, BY_ROW, batch, head, row, column);
    }
    if (count > layout->capacity) {
      return FAIL(THIN_INVALID, "batch entry %d of the mask has %" PRId64 " blocks, and the capacity is %d",
                  batch, count, layout->capacity);
    }
  }
  return THIN_OK;
}

static thin_status check_bsr(const layout_problem *p) {
  const int64_t rows = p->starts.shape[0] - 1, blocks = p->columns.shape[0];
  for (int64_t row = 0; row < rows; row++) {
    const int64_t first = index_at(&p->starts, row), end = index_at(&p->starts, row + 1);
    if ((row == 0 && first != 0) || end < first || end > blocks || (row == rows - 1 && end != blocks))
      return FAIL(THIN_INVALID, "starts must rise from 0 to the number of blocks, %" PRId64, blocks);
    for (int64_t at = first, least = 0; at < end; least = index_at(&p->columns, at++) + 1) {
      if (index_at(&p->columns, at) < least || index_at(&p->columns, at) >= p->layout.lengths[BY_COLUMN])
        return FAIL(THIN_INVALID, "the columns of row %" PRId64 " must rise strictly, from 0 up to %d", row,
                    p->layout.lengths[BY_COLUMN] - 1);
    }
  }
  return THIN_OK;
}

static void count_blocks(const layout_problem *p, int side, int batch, int head, int line) {
  int count = 0;
  for (int along = 0; along < p->layout.lengths[1 - side]; along++)
    count += mask_keeps(p, side, batch, head, line, along);
  p->layout.lines[side][layout_line_at(&p->layout, side, batch, head, line)].count = count;
}

static void list_line(const layout_problem *p, int side, int batch, int head, int rank) {
  const layout_view *layout = &p->layout;
  const layout_line line = place_line(layout, side, batch, head, rank);
  layout_entry *entries = layout_entries(layout, side, batch);
  for (int along = 0, at = line.first; at < line.first + line.count && along < layout->lengths[1 - side];
       along++) {
    if (!mask_keeps(p, side, batch, head, line.index, along)) continue;
    layout_entry entry = {along, side == BY_ROW ? at : find_slot(layout, batch, head, along, line.index)};
    entries[at++] = entry;
  }
}

/* Each head's rows, and then its columns. */
static int64_t count_lines(const layout_view *layout) {
  return (int64_t)layout->batch * layout->heads * (layout->lengths[BY_ROW] + layout->lengths[BY_COLUMN]);
}

static void run_step(int64_t begin, int64_t end, void *problem) {
  const layout_problem *p = problem;
  const layout_view *layout = &p->layout;
  const int rows = layout->lengths[BY_ROW], both = rows + layout->lengths[BY_COLUMN];
  for (int64_t item = begin; item < end; item++) {
    const int plane = (int)(item / both), batch = plane / layout->heads, head = plane % layout->heads;
    const int side = item % both < rows ? BY_ROW : BY_COLUMN, place = (int)(item % both) - side * rows;
    if (p->step == COUNT_BLOCKS) {
      count_blocks(p, side, batch, head, place);
    } else if (p->step == RANK_LINES) {
      queue_line(layout, side, batch, head, place, compare_lines(layout, side, batch, head, place, 0, 1));
    } else if (p->step == (side == BY_ROW ? LIST_ROWS : LIST_COLUMNS)) {
      list_line(p, side, batch, head, place);
    }
  }
}

static thin_status build_on_cpu(const kernel_job *job) {
  layout_problem p = *(const layout_problem *)job->problem;
  if (!p.mask.rank) TRY(check_bsr(&p));
  if (p.mask.rank || p.columns.shape[0] > p.layout.capacity) TRY(check_capacity(&p));
  int64_t items = count_lines(&p.layout);
  for (p.step = COUNT_BLOCKS; p.step < LAYOUT_STEPS; p.step++)
    cpu_parallel_for(job->context, items, (double)items * p.layout.lengths[BY_ROW], run_step, &p);
  return THIN_OK;
}

static thin_status build_on_gpu(const kernel_job *job) {
  layout_problem p = *(const layout_problem *)job->problem;
  const cuda_grid grid = {.entry = "sm80_block_layout",
                          .blocks = smaller(divide_up(count_lines(&p.layout), LAYOUT_WARPS),
                                            (int64_t)BLOCKS_PER_SM * job->context->cuda->sm_count),
                          .threads = 32 * LAYOUT_WARPS,
                          .shared_bytes = (int)sizeof(int[32 * LAYOUT_WARPS])};
  for (p.step = COUNT_BLOCKS; p.step < LAYOUT_STEPS; p.step++) TRY(cuda_launch(job, &grid, &p));
  return THIN_OK;
}

thin_status build_layout_in(const kernel_job *job, const layout_view *layout, const thin_tensor *mask) {
  const layout_problem problem = {.layout = *layout, .mask = *mask};
  const kernel_job step = {.context = job->context, .problem = &problem, .stream = job->stream};
  return job->context->cuda ? build_on_gpu(&step) : build_on_cpu(&step);
}

static const kernel builders[] = {
    {"sm80_layout", TARGET_SM80, DTYPE_BIT(THIN_U8), .launch = build_on_gpu},
    {"plain_layout", TARGET_PLAIN, DTYPE_BIT(THIN_U8), .launch = build_on_cpu},
    {0},
};

const kernel_table block_layout_table = {"block_layout", (const kernel *const[]){builders, NULL}};

static thin_status build(const thin_context *context, layout_problem *problem, thin_layout *layout,
                         const thin_call *call) {
  TRY(check_context(context));
  if (!layout) return FAIL(THIN_INVALID, "layout is null");
  thin_layout made;
  TRY(READ_STRUCT(&made, layout));
  const bool has_mask = problem->mask.rank;
  if (has_mask) memcpy(made.shape, problem->mask.shape, sizeof made.shape);
  TRY(check_layout_sizes(&made));
  if (!has_mask)
    TRY(check_vector(&problem->starts, "starts", problem->starts.dtype,
                     made.shape[0] * made.shape[1] * made.shape[2] + 1));
  if (made.data) {
    thin_tensor bytes;
    TRY(check_layout(&made, &problem->layout, &bytes));
    TRY(check_apart(&bytes, "the layout", has_mask ? &problem->mask : &problem->starts,
                    has_mask ? "mask" : "starts"));
    if (!has_mask) TRY(check_apart(&bytes, "the layout", &problem->columns, "columns"));
  }
  TRY(dispatch(&block_layout_table, context, THIN_U8, made.data ? problem : NULL, call));
  made.bytes = view_layout(&made, &problem->layout);
  WRITE_STRUCT(layout, &made);
  return THIN_OK;
}

thin_status thin_layout_build(const thin_context *context, const thin_tensor *mask, thin_layout *layout,
                              const thin_call *call) {
  TRY(check_tensor(mask, "mask", 4, DTYPE_BIT(THIN_U8)));
  return build(context, &(layout_problem){.mask = *mask}, layout, call);
}

thin_status thin_layout_from_bsr(const thin_context *context, const thin_tensor *starts,
                                 const thin_tensor *columns, thin_layout *layout, const thin_call *call) {
  TRY(check_tensor(starts, "starts", 1, DTYPES_INDEX));
  TRY(check_tensor(columns, "columns", 1, DTYPES_INDEX));
  return build(context, &(layout_problem){.starts = *starts, .columns = *columns}, layout, call);
}
