/* Rounding an operand to 8 bits on its way into a kernel of any family. */
#pragma once

#include "core/kernel.h"

extern const kernel_table quantize_table;

/* The bytes that round_operand takes from the start of the job's workspace. A multiple of 256. */
size_t rounded_operand_bytes(const kernel_job *job, const thin_tensor *matrix, thin_dtype dtype);

/* Replaces `matrix` by one of `dtype` that the device's kernels can read, and `scale` by its rows' scales.
 * One that has the type already keeps its scales. On a GPU the result may have more columns, which are zero.
 */
thin_status round_operand(const kernel_job *job, thin_tensor *matrix, thin_tensor *scale, thin_dtype dtype);
