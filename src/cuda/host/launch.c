#include "cuda/host/launch.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "core/dtype.h"
#include "core/status.h"
#include "core/tensor.h"
#include "cuda/host/copy_params.h"
#include "cuda/host/driver.h"

enum { PIECE_BYTES = 16, STRIDING_THREADS = 256, STRIDING_BLOCKS_PER_SM = 32 };

entry_name name_entry(thin_dtype dtype, const char *stem, ...) {
  static const char suffixes[][8] = {[THIN_F32] = "_f32",
                                     [THIN_F16] = "_f16",
                                     [THIN_BF16] = "_bf16",
                                     [THIN_I8] = "_int8",
                                     [THIN_F8_E4M3] = "_e4m3"};
  entry_name name;
  va_list values;
  va_start(values, stem);
  vsnprintf(name.text, sizeof name.text - sizeof *suffixes, stem, values);
  va_end(values);
  memcpy(name.text + strlen(name.text), suffixes[dtype], sizeof *suffixes);
  return name;
}

thin_status cuda_launch(const kernel_job *job, const cuda_grid *grid, const void *parameters) {
  void *function = cuda_find_function(job->context->cuda, grid->entry);
  if (!function) return FAIL(THIN_UNSUPPORTED, "kernel %s is not in this build", grid->entry);
  if (grid->blocks > INT32_MAX) {
    return FAIL(THIN_UNSUPPORTED, "%s would need %" PRId64 " blocks", grid->entry, grid->blocks);
  }
  launch_attribute attributes[2];
  launch_config config = {.grid = {(unsigned)grid->blocks, 1, 1},
                          .block = {(unsigned)grid->threads, 1, 1},
                          .shared_bytes = (unsigned)grid->shared_bytes,
                          .stream = job->stream,
                          .attributes = attributes};
  if (grid->cluster > 1) {
    attributes[config.attribute_count++] =
        (launch_attribute){.id = LAUNCH_CLUSTER_SIZE, .value = {(unsigned)grid->cluster, 1, 1}};
  }
  if (grid->dependent)
    attributes[config.attribute_count++] = (launch_attribute){.id = LAUNCH_DEPENDENT, .value = {1}};
  void *arguments[] = {(void *)parameters};
  return driver_check(cuda_driver.cuLaunchKernelEx(&config, function, arguments, NULL), grid->entry);
}

cuda_grid cuda_striding_grid(const kernel_job *job, const char *entry, int64_t items) {
  int64_t most = (int64_t)job->context->cuda->sm_count * STRIDING_BLOCKS_PER_SM;
  return (cuda_grid){.entry = entry,
                     .blocks = larger(1, smaller(divide_up(items, STRIDING_THREADS), most)),
                     .threads = STRIDING_THREADS};
}

thin_status cuda_fence(const kernel_job *job) {
  int unused = 0;
  return cuda_launch(job, &(cuda_grid){.entry = "sm80_fence", .blocks = 1, .threads = 32}, &unused);
}

thin_status cuda_check_may_wait(const kernel_job *job) {
  int capturing;
  TRY(DRIVER(cuStreamIsCapturing, job->stream, &capturing));
  if (!capturing) return THIN_OK;
  return FAIL(THIN_UNSUPPORTED, "packing waits for the GPU, so a CUDA graph cannot capture it");
}

static thin_status run_validation(const kernel_job *job, const cuda_grid *grid, const void *parameters,
                                  uint64_t *first) {
  void *first_fault = job->context->cuda->first_fault;
  TRY(DRIVER(cuMemsetD8Async, first_fault, 0xFF, sizeof *first, job->stream));
  TRY(cuda_launch(job, grid, parameters));
  TRY(DRIVER(cuMemcpyAsync, first, first_fault, sizeof *first, job->stream));
  return DRIVER(cuStreamSynchronize, job->stream);
}

thin_status cuda_find_first(const kernel_job *job, const cuda_grid *grid, const void *parameters,
                            uint64_t **fault_field, uint64_t *first) {
  TRY(cuda_check_may_wait(job));
  cuda_device *device = job->context->cuda;
  *fault_field = device->first_fault;
  pthread_mutex_lock(&device->fault_lock);
  thin_status status = run_validation(job, grid, parameters, first);
  pthread_mutex_unlock(&device->fault_lock);
  return status;
}

bool cuda_can_map(const thin_tensor *matrix) {
  int64_t bytes = dtype_bytes(matrix->dtype);
  return rows_are_aligned(matrix, PIECE_BYTES) && matrix->shape[1] > 0 &&
         matrix->shape[1] * bytes % PIECE_BYTES == 0 && matrix->strides[0] * bytes < INT64_C(1) << 40;
}

thin_status cuda_map_matrix(tensor_map *map, const thin_tensor *matrix, int box_rows) {
  int bytes = dtype_bytes(matrix->dtype);
  uint64_t sizes[] = {(uint64_t)matrix->shape[1], (uint64_t)matrix->shape[0]};
  uint64_t pitch = (uint64_t)((matrix->shape[0] > 1 ? matrix->strides[0] : matrix->shape[1]) * bytes);
  unsigned box[] = {128U / (unsigned)bytes, (unsigned)box_rows}, steps[] = {1, 1};
  static const int types[] = {[1] = MAP_UINT8, [2] = MAP_UINT16, [4] = MAP_UINT32};
  return DRIVER(cuTensorMapEncodeTiled, map, types[bytes], 2, matrix->data, sizes, &pitch, box, steps, 0,
                MAP_SWIZZLE_128, MAP_L2_PROMOTION_256, 0);
}

/* Rows of the copy start on 128-byte lines, which TMA reads fastest. */
static int64_t padded_columns(int64_t columns) { return round_up(larger(columns, 1), COPY_TILE); }

size_t cuda_copy_bytes(int64_t rows, int64_t columns) {
  return (size_t)(rows * padded_columns(columns)) * sizeof(uint16_t);
}

size_t cuda_aligned_copy_bytes(const thin_tensor *matrix) {
  return cuda_can_map(matrix) ? 0 : cuda_copy_bytes(matrix->shape[0], matrix->shape[1]);
}

thin_status cuda_align_rows(const kernel_job *job, const thin_tensor *matrix, thin_tensor *aligned) {
  if (cuda_can_map(matrix)) {
    *aligned = *matrix;
    return THIN_OK;
  }
  *aligned = thin_matrix(job->workspace, matrix->dtype, matrix->shape[0], padded_columns(matrix->shape[1]));
  copy_params params = {matrix->data,       aligned->data,      matrix->shape[0], matrix->shape[1],
                        matrix->strides[0], matrix->strides[1], aligned->shape[1]};
  cuda_grid grid = {.entry = "sm80_copy_rows",
                    .blocks = divide_up(params.rows, COPY_TILE) * (params.padded_columns / COPY_TILE),
                    .threads = COPY_THREADS,
                    .shared_bytes = COPY_SHARED_BYTES};
  return cuda_launch(job, &grid, &params);
}

thin_status cuda_realign_rows(const kernel_job *job, thin_tensor *matrix) {
  copy_params params = {matrix->data,
                        job->workspace,
                        matrix->shape[0],
                        matrix->shape[1],
                        matrix->strides[0],
                        1,
                        padded_columns(matrix->shape[1])};
  matrix->data = params.to;
  matrix->strides[0] = params.padded_columns;
  cuda_grid grid = {.entry = "sm90_realign_rows",
                    .blocks = divide_up(params.rows * divide_up(params.columns, COPY_RUN), COPY_THREADS / 32),
                    .threads = COPY_THREADS,
                    .dependent = true};
  return cuda_launch(job, &grid, &params);
}
