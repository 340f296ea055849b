/* The kernels behind pruning, packing and unpacking. */
#include "two_four/format/convert.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>

#include "core/dtype.h"
#include "core/status.h"
#include "cpu/cpu.h"
#include "cuda/host/launch.h"
#include "two_four/two_four.h"

static bool is_packing(const conversion *job) { return job->to.layout == LAYOUT_PACKED; }

static thin_status report_fault(const conversion *job, uint64_t first_fault) {
  if (first_fault == NO_FAULT) return THIN_OK;
  int fault = (int)(first_fault % FAULT_KINDS);
  int64_t number = (int64_t)(first_fault / FAULT_KINDS), groups = groups_to_validate(job);
  int64_t row = number / groups, first = number % groups * 4, last = smaller(first + 3, job->columns - 1);
  if (fault == FAULT_BAD_SCALE && job->group_size) {
    return FAIL(THIN_INVALID,
                "an int4 weight must be finite: at row %" PRId64 ", column %" PRId64
                ", eight times the scale is Inf or NaN in %s",
                row, first, dtype_name(job->scale_dtype));
  }
  if (fault == FAULT_NOT_INT4) {
    return FAIL(THIN_INVALID,
                "int4 values run from -8 to 7: row %" PRId64 ", columns %" PRId64 "-%" PRId64 " hold another",
                row, first, last);
  }
  if (fault == FAULT_BAD_SCALE) {
    return FAIL(THIN_INVALID, "an 8-bit weight must be finite: row %" PRId64 " has a scale of Inf or NaN",
                row);
  }
  if (fault == FAULT_NAN_VALUE) {
    return FAIL(THIN_INVALID,
                "an 8-bit weight must be finite: row %" PRId64 ", columns %" PRId64 "-%" PRId64 " hold a NaN",
                row, first, last);
  }
  if (fault >= FAULT_VALUE_IN_PADDING) {
    return FAIL(THIN_INVALID, "stored weight is not 2:4: row %" PRId64 " has %s past its %" PRId64 " columns",
                row, fault == FAULT_VALUE_IN_PADDING ? "a non-zero value" : "mask bits", job->columns);
  }
  bool dense = job->from.layout == LAYOUT_DENSE;
  return FAIL(THIN_INVALID, "%s is not 2:4: row %" PRId64 ", columns %" PRId64 "-%" PRId64 " hold %d %s",
              dense ? "weight" : "stored weight", row, first, last, fault, dense ? "non-zeros" : "mask bits");
}

typedef struct {
  const conversion *job;
  _Atomic uint64_t lowest;
} validation;

static void validate_rows(int64_t begin, int64_t end, void *argument) {
  validation *state = argument;
  const conversion job = *state->job;
  for (int64_t row = begin; row < end; row++) {
    for (int64_t group = 0; group < groups_to_validate(&job); group++) {
      uint64_t first_fault = encoded_fault(&job, row, group);
      if (first_fault == NO_FAULT) continue;
      uint64_t seen = atomic_load(&state->lowest);
      while (first_fault < seen && !atomic_compare_exchange_weak(&state->lowest, &seen, first_fault)) {
      }
      return;
    }
  }
}

static void convert_rows(int64_t begin, int64_t end, void *argument) {
  const conversion job = *(const conversion *)argument;
  for (int64_t row = begin; row < end; row++) {
    for (int64_t index = 0; index < job.chunks_along; index++) convert_chunk(&job, row, index);
  }
}

static void *advanced(void *data, int64_t bytes) { return data ? (char *)data + bytes : NULL; }

static void skip_experts(const conversion *job, weight_view *view, int64_t count) {
  if (view->layout == LAYOUT_PACKED) {
    view->data = advanced(view->data, count * job->expert_bytes);
    view->scale = advanced(view->scale, count * job->expert_bytes);
    return;
  }
  const int64_t rows = count * job->rows;
  view->data = advanced(view->data, rows * view->row_stride * dtype_bytes(view->dtype));
  view->mask = advanced(view->mask, rows * view->mask_row_stride);
  view->scale = advanced(view->scale, rows * view->scale_stride * (job->group_size ? scale_bytes(job) : 4));
}

typedef thin_status conversion_step(const kernel_job *call, conversion job);

static thin_status for_each_expert(const kernel_job *call, conversion_step *step) {
  const conversion *all = call->problem;
  if (!all->experts) return step(call, *all);
  for (int64_t expert = 0; expert < all->experts; expert++) {
    conversion job = *all;
    skip_experts(all, &job.from, expert);
    skip_experts(all, &job.to, expert);
    const thin_status status = step(call, job);
    if (status == THIN_OK) continue;
    char reason[256];
    snprintf(reason, sizeof reason, "%s", thin_last_error());
    return FAIL(status, "expert %" PRId64 ": %s", expert, reason);
  }
  return THIN_OK;
}

static thin_status validate_on_cpu(const kernel_job *call, conversion job) {
  validation state = {&job, NO_FAULT};
  cpu_parallel_for(call->context, job.rows, (double)job.rows * (double)job.columns, validate_rows, &state);
  return report_fault(&job, atomic_load(&state.lowest));
}

static thin_status convert_on_cpu(const kernel_job *call, conversion job) {
  cpu_parallel_for(call->context, job.padded_rows, (double)job.rows * (double)job.columns, convert_rows,
                   &job);
  return THIN_OK;
}

static thin_status launch_on_cpu(const kernel_job *call) {
  if (is_packing(call->problem)) TRY(for_each_expert(call, validate_on_cpu));
  return for_each_expert(call, convert_on_cpu);
}

static thin_status validate_on_gpu(const kernel_job *call, conversion job) {
  uint64_t first_fault;
  cuda_grid grid = cuda_striding_grid(call, "sm80_two_four_validate", job.rows * groups_to_validate(&job));
  TRY(cuda_find_first(call, &grid, &job, &job.first_bad, &first_fault));
  return report_fault(&job, first_fault);
}

static thin_status convert_on_gpu(const kernel_job *call, conversion job) {
  cuda_grid grid = cuda_striding_grid(call, "sm80_two_four_convert", job.padded_rows * job.chunks_along);
  return cuda_launch(call, &grid, &job);
}

static thin_status find_leaning(const kernel_job *call, conversion job) {
  uint64_t first_row;
  cuda_grid grid = cuda_striding_grid(call, "sm80_two_four_find_leaning", job.rows * 32);
  TRY(cuda_find_first(call, &grid, &job, &job.first_bad, &first_row));
  *job.leans = first_row != NO_FAULT;
  return THIN_OK;
}

static thin_status launch_on_gpu(const kernel_job *call) {
  const conversion *job = call->problem;
  if (job->leans) return find_leaning(call, *job);
  if (is_packing(job)) TRY(for_each_expert(call, validate_on_gpu));
  TRY(for_each_expert(call, convert_on_gpu));
  return is_packing(job) ? cuda_fence(call) : THIN_OK;
}

static const kernel kernels[] = {
    {"plain_convert", TARGET_PLAIN, DTYPES_FLOAT | DTYPES_8_BIT, .launch = launch_on_cpu},
    {"sm80_convert", TARGET_SM80, DTYPES_FLOAT | DTYPES_8_BIT, .launch = launch_on_gpu},
    {0},
};

const kernel_table two_four_convert_table = {"convert", (const kernel *const[]){kernels, NULL}};
