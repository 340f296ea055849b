/* Checks on the operands of block-sparse operations. */
#include <inttypes.h>

#include "block/block.h"
#include "core/dtype.h"
#include "core/status.h"
#include "core/tensor.h"

#define SHAPE_FORMAT "[%" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64 "]"
#define SHAPE_VALUES(shape) (shape)[0], (shape)[1], (shape)[2], (shape)[3]

thin_status check_stack(const thin_tensor *tensor, const char *name, thin_dtype dtype,
                        const int64_t shape[4]) {
  TRY(check_tensor(tensor, name, 4, DTYPE_BIT(dtype)));
  if (memcmp(tensor->shape, shape, sizeof tensor->shape) == 0) return THIN_OK;
  return FAIL(THIN_INVALID, "%s is " SHAPE_FORMAT "; expected " SHAPE_FORMAT, name,
              SHAPE_VALUES(tensor->shape), SHAPE_VALUES(shape));
}

thin_status check_packed_blocks(const thin_tensor *tensor, const char *name, thin_dtype dtype,
                                const layout_view *layout, int64_t batch, int64_t heads) {
  TRY(check_planes(layout, batch, heads));
  int64_t slots = layout->capacity * (layout->heads > 1 ? 1 : heads);
  return check_stack(tensor, name, dtype, (int64_t[]){batch, slots, layout->block, layout->block});
}

bool runs_are_aligned(const thin_tensor *stack, int axis, int bytes) {
  if (!is_aligned(stack->data, (size_t)bytes) || stack->strides[axis] != 1) return false;
  for (int other = 0; other < 4; other++) {
    if (other == axis || stack->shape[other] == 1) continue;
    if (stack->strides[other] * dtype_bytes(stack->dtype) % bytes != 0) return false;
  }
  return true;
}

void zero_spare_slots(const layout_view *layout, const thin_tensor *out, int heads) {
  for (int plane = 0; plane < out->shape[0] * heads; plane++) {
    const int batch = plane / heads, block = layout->block;
    const spare_slots spare = layout_spare_slots(layout, batch, plane % heads);
    for (int slot = spare.begin; slot < spare.end; slot++) {
      for (int at = 0; at < block * block; at++)
        store_float(out->data, out->dtype, offset_in(out, batch, slot, at / block, at % block), 0);
    }
  }
}

thin_tensor as_stack(const thin_tensor *tensor) {
  thin_tensor stack = {tensor->data, tensor->dtype, 4, {1, 1, 1, 1}, {0}};
  memcpy(stack.shape + 4 - tensor->rank, tensor->shape, (size_t)tensor->rank * sizeof(int64_t));
  memcpy(stack.strides + 4 - tensor->rank, tensor->strides, (size_t)tensor->rank * sizeof(int64_t));
  return stack;
}
