#include "cuda/host/stack.h"

#include "core/common.h"
#include "cuda/host/driver.h"

enum { PIECE_BYTES = 16, PIECE = PIECE_BYTES / sizeof(uint16_t) };

bool cuda_can_map_stack(const thin_tensor *stack) {
  if (!is_aligned(stack->data, PIECE_BYTES) || stack->strides[3] != 1) return false;
  for (int axis = 0; axis < 3; axis++) {
    int64_t stride = stack->strides[axis];
    if (stack->shape[axis] == 1) continue;
    if (stride % PIECE != 0 || stride < (axis == 2 ? stack->shape[3] : 0) || stride >> 39) return false;
  }
  return true;
}

thin_status cuda_map_stack(tensor_map *map, const thin_tensor *stack, int box_rows, int box_columns) {
  uint64_t sizes[4] = {(uint64_t)stack->shape[3]}, pitches[3];
  for (int axis = 0; axis < 3; axis++) {
    bool moves = stack->shape[axis] > 1 && stack->strides[axis] != 0;
    sizes[3 - axis] = moves ? (uint64_t)stack->shape[axis] : 1;
    pitches[2 - axis] =
        sizeof(uint16_t) * (uint64_t)(moves ? stack->strides[axis] : round_up(stack->shape[3], PIECE));
  }
  unsigned box[] = {(unsigned)box_columns, (unsigned)box_rows, 1, 1}, steps[] = {1, 1, 1, 1};
  int swizzle = box_columns == 64 ? MAP_SWIZZLE_128 : box_columns == 32 ? MAP_SWIZZLE_64 : MAP_SWIZZLE_32;
  return DRIVER(cuTensorMapEncodeTiled, map, MAP_UINT16, 4, stack->data, sizes, pitches, box, steps, 0,
                swizzle, box_columns == 64 ? MAP_L2_PROMOTION_256 : 0, 0);
}
