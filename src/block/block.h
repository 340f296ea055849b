/* What the files of the block family share on the host. */
#pragma once

#include "block/format/problems.h"
#include "core/kernel.h"
#include "core/layout.h"
#include "core/view.h"
#include "core/weights.h"

extern const weight_format block_format;
extern const kernel_table block_layout_table, block_convert_table, block_matmul_table, block_softmax_table;

/* The share of a weight's blocks that must be empty for it to beat dense, and the relative time of one kept
 * value. */
double block_break_even(thin_device device, thin_dtype dtype, int block);
double block_value_cost(int block);

/* Builds a layout from its mask, as a step of a kernel that is running. */
thin_status build_layout_in(const kernel_job *job, const layout_view *layout, const thin_tensor *mask);

/* That a tensor has this type, and this shape of rank 4. */
thin_status check_stack(const thin_tensor *tensor, const char *name, thin_dtype dtype,
                        const int64_t shape[4]);

/* That a tensor is packed by the layout, for this batch size and number of heads. */
thin_status check_packed_blocks(const thin_tensor *tensor, const char *name, thin_dtype dtype,
                                const layout_view *layout, int64_t batch, int64_t heads);

/* Whether `axis` is contiguous, and every run along it starts on a multiple of `bytes`. */
bool runs_are_aligned(const thin_tensor *stack, int axis, int bytes);

/* How many blocks all batch entries and heads hold, if the layout is filled to its capacity. */
static inline double blocks_in_all(const layout_view *layout, int batch, int heads) {
  return (double)layout->capacity * batch * (layout->heads > 1 ? 1 : heads);
}

/* Zeroes the slots of a packed output in host memory that hold no block. */
void zero_spare_slots(const layout_view *layout, const thin_tensor *out, int heads);

/* A view of lower rank, with leading axes of size 1. */
thin_tensor as_stack(const thin_tensor *tensor);
