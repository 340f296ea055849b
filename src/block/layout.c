/* thin_layout_build: check, choose, launch. */
#include <inttypes.h>

#include "block/block.h"
#include "block/format/layout_steps.h"
#include "core/dtype.h"
#include "core/status.h"
#include "core/tensor.h"
#include "cpu/cpu.h"
#include "cuda/host/launch.h"

static thin_status check_capacity(const layout_problem *p) {
  const layout_view *layout = &p->layout;
  for (int batch = 0; batch < layout->batch; batch++) {
    int64_t count = 0;
    for (int line = 0; line < layout->heads * layout->lengths[BY_ROW]; line++) {
      int head = line / layout->lengths[BY_ROW], row = line % layout->lengths[BY_ROW];
      for (int column = 0; column < layout->lengths[BY_COLUMN]; column++)
        count += mask_keeps(&p->mask, BY_ROW, batch, head, row, column);
    }
    if (count > layout->capacity) {
      return FAIL(THIN_INVALID, "batch entry %d of the mask has %" PRId64 " blocks, and the capacity is %d",
                  batch, count, layout->capacity);
    }
  }
  return THIN_OK;
}

static void run_items(int64_t begin, int64_t end, void *problem) {
  for (int64_t item = begin; item < end; item++) run_layout_step(problem, item);
}

static thin_status build_on_cpu(const kernel_job *job) {
  layout_problem p = *(const layout_problem *)job->problem;
  TRY(check_capacity(&p));
  int64_t items = layout_items(&p.layout);
  for (p.step = COUNT_BLOCKS; p.step < LAYOUT_STEPS; p.step++)
    cpu_parallel_for(job->context, items, (double)items * p.layout.lengths[BY_ROW], run_items, &p);
  return THIN_OK;
}

static thin_status build_on_gpu(const kernel_job *job) {
  layout_problem p = *(const layout_problem *)job->problem;
  cuda_grid grid = cuda_striding_grid(job, "sm80_block_layout", layout_items(&p.layout));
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

thin_status thin_layout_build(const thin_context *context, const thin_tensor *mask, thin_layout *layout,
                              const thin_call *call) {
  TRY(check_context(context));
  TRY(check_tensor(mask, "mask", 4, DTYPE_BIT(THIN_U8)));
  if (!layout) return FAIL(THIN_INVALID, "layout is null");
  thin_layout made;
  TRY(READ_STRUCT(&made, layout));
  memcpy(made.shape, mask->shape, sizeof made.shape);
  TRY(check_layout_sizes(&made));
  layout_problem problem = {.mask = *mask};
  if (made.data) {
    thin_tensor bytes;
    TRY(check_layout(&made, &problem.layout, &bytes));
    TRY(check_apart(&bytes, "the layout", mask, "mask"));
  }
  TRY(dispatch(&block_layout_table, context, THIN_U8, made.data ? &problem : NULL, call));
  made.bytes = view_layout(&made, &problem.layout);
  WRITE_STRUCT(layout, &made);
  return THIN_OK;
}
