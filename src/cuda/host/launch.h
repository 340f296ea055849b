/* Launching kernels. Dispatch has made the device current. */
#pragma once

#include "core/kernel.h"
#include "cuda/host/device.h"
#include "cuda/ptx/tensor_map.h"

typedef struct {
  char text[64];
} entry_name;

/* The name of a kernel's instance: the formatted stem, and then _f32, _f16, _bf16, _int8 or _e4m3. */
__attribute__((format(printf, 2, 3))) entry_name name_entry(thin_dtype dtype, const char *stem, ...);

typedef struct {
  const char *entry;
  int64_t blocks;
  int threads;
  int shared_bytes;
  int cluster;    /* blocks in a cluster; 0 or 1 for none */
  bool dependent; /* may start before the previous kernel ends, so it must call wait_for_previous_kernel */
} cuda_grid;

thin_status cuda_launch(const kernel_job *job, const cuda_grid *grid, const void *parameters);

/* A grid for a kernel whose threads stride over `items`. */
cuda_grid cuda_striding_grid(const kernel_job *job, const char *entry, int64_t items);

/* An ordinary, empty launch. A dependent kernel can overlap it, but nothing that came before it. */
thin_status cuda_fence(const kernel_job *job);

/* That the stream is not being captured. */
thin_status cuda_check_may_wait(const kernel_job *job);

/* Runs a kernel that lowers the word at `*fault_field`, which lies in `parameters`, from UINT64_MAX to the
 * number of the first bad item. Waits for it, so only set-up calls may use this. */
thin_status cuda_find_first(const kernel_job *job, const cuda_grid *grid, const void *parameters,
                            uint64_t **fault_field, uint64_t *first);

/* Whether TMA can address a matrix. */
bool cuda_can_map(const thin_tensor *matrix);

/* Describes such a matrix in boxes of `box_rows` by 128 bytes, with the 128-byte swizzle. Loads read zero
 * outside the matrix, and stores skip it. */
thin_status cuda_map_matrix(tensor_map *map, const thin_tensor *matrix, int box_rows);

/* Kernels read 16-bit matrices in whole aligned 16-byte pieces. These copy one that cannot be read so into
 * the start of the workspace, padding its rows with zeros. The size is zero when no copy is needed. */
size_t cuda_aligned_copy_bytes(const thin_tensor *matrix);
thin_status cuda_align_rows(const kernel_job *job, const thin_tensor *matrix, thin_tensor *aligned);

/* TMA is slower on rows that straddle its 128-byte lines. This copies a 16-bit matrix that it can map to rows
 * that do not, at the start of the workspace. It needs Hopper. */
thin_status cuda_realign_rows(const kernel_job *job, thin_tensor *matrix);

/* The workspace that either copy takes. */
size_t cuda_copy_bytes(int64_t rows, int64_t columns);
