/* Stacks of 16-bit matrices, [batch, plane, row, column], for TMA. */
#pragma once

#include "cuda/ptx/tensor_map.h"
#include "thinmat.h"

#include <stdbool.h>

/* Whether its rows are contiguous and 16-byte aligned, and no stride is negative. */
bool cuda_can_map_stack(const thin_tensor *stack);

/* Describes such a stack in boxes whose rows are 32, 64 or 128 bytes, swizzled to match. Loads read zero
 * outside a matrix. A batch or plane axis with a stride of zero has only coordinate 0. */
thin_status cuda_map_stack(tensor_map *map, const thin_tensor *stack, int box_rows, int box_columns);
