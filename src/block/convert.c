#include "block/convert.h"

#include <stdlib.h>

#include "core/dtype.h"
#include "core/status.h"
#include "cpu/cpu.h"
#include "cuda/host/driver.h"
#include "cuda/host/launch.h"

static void run_items(int64_t begin, int64_t end, void *conversion) {
  const block_conversion own = *(const block_conversion *)conversion;
  for (int64_t item = begin; item < end; item++) run_convert_step(&own, item);
}

static thin_status run_step(const kernel_job *job, block_conversion *c, convert_step step) {
  c->step = step;
  if (job->context->cuda) {
    cuda_grid grid = cuda_striding_grid(job, "sm80_block_convert", convert_items(c));
    return cuda_launch(job, &grid, c);
  }
  cpu_parallel_for(job->context, convert_items(c), (double)c->rows * (double)c->columns, run_items, c);
  return THIN_OK;
}

static thin_status find_lowest_kept(const kernel_job *job, const block_conversion *c) {
  if (job->context->cuda) {
    int threads = (int)smaller(SELECT_THREADS, round_up(blocks_in_mask(c), 32));
    return cuda_launch(job, &(cuda_grid){"sm80_block_select", 1, threads, .shared_bytes = sizeof(int[2][32])},
                       c);
  }
  uint64_t lowest = 0;
  for (uint64_t bit = UINT64_C(1) << 63; bit; bit >>= 1) {
    if (count_keys_from(c, lowest | bit, 0, 1) >= c->kept) lowest |= bit;
  }
  c->keys[blocks_in_mask(c)] = lowest;
  return THIN_OK;
}

static thin_status prune(const kernel_job *job, block_conversion *c) {
  c->keys = job->workspace;
  c->mask.data = c->keys + blocks_in_mask(c) + 1;
  TRY(run_step(job, c, SCORE_BLOCKS));
  TRY(find_lowest_kept(job, c));
  TRY(run_step(job, c, MARK_HIGHEST));
  return run_step(job, c, MOVE_VALUES);
}

static thin_status mark(const kernel_job *job, block_conversion *c) {
  return run_step(job, c, c->from_mask.data ? COPY_MASK : MARK_NON_ZERO);
}

static thin_status mark_on_gpu_for_host(const kernel_job *job, block_conversion *c, uint8_t *host_mask) {
  TRY(cuda_check_may_wait(job));
  const size_t bytes = (size_t)blocks_in_mask(c);
  TRY(DRIVER(cuMemAlloc, &c->mask.data, bytes));
  thin_status status = mark(job, c);
  if (status == THIN_OK) status = DRIVER(cuMemcpyAsync, host_mask, c->mask.data, bytes, job->stream);
  if (status == THIN_OK) status = DRIVER(cuStreamSynchronize, job->stream);
  cuda_driver.cuMemFree(c->mask.data);
  return status;
}

static thin_status count_kept(const kernel_job *job, block_conversion *c, int64_t *count) {
  uint8_t *mask = c->mask.data = calloc((size_t)blocks_in_mask(c), 1);
  if (!mask) return FAIL(THIN_OUT_OF_MEMORY, "no memory for a mask of blocks");
  thin_status status = job->context->cuda ? mark_on_gpu_for_host(job, c, mask) : mark(job, c);
  *count = 0;
  for (int64_t at = 0; at < blocks_in_mask(c); at++) *count += mask[at];
  free(mask);
  return status;
}

static thin_status pack(const kernel_job *job, block_conversion *c) {
  const thin_tensor mask = as_stack(&c->mask);
  TRY(mark(job, c));
  TRY(build_layout_in(job, &c->layout, &mask));
  TRY(run_step(job, c, MOVE_VALUES));
  return job->context->cuda ? cuda_fence(job) : THIN_OK;
}

static thin_status launch(const kernel_job *job) {
  const convert_problem *p = job->problem;
  block_conversion c = p->steps;
  if (p->goal == PRUNE_BLOCKS) return prune(job, &c);
  if (p->goal == COUNT_KEPT) return count_kept(job, &c, p->count);
  if (p->goal == PACK_BLOCKS) return pack(job, &c);
  if (c.from_mask.data) TRY(run_step(job, &c, COPY_MASK));
  return run_step(job, &c, MOVE_VALUES);
}

static size_t workspace(const kernel_job *job) {
  const convert_problem *p = job->problem;
  return p->goal == PRUNE_BLOCKS ? (size_t)(blocks_in_mask(&p->steps) + 1) * (sizeof(uint64_t) + 1) : 0;
}

static const kernel converters[] = {
    {"sm80_block_convert", TARGET_SM80, DTYPES_FLOAT, .workspace = workspace, .launch = launch},
    {"plain_block_convert", TARGET_PLAIN, DTYPES_FLOAT, .workspace = workspace, .launch = launch},
    {0},
};

const kernel_table block_convert_table = {"block_convert", (const kernel *const[]){converters, NULL}};
