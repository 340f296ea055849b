/* Checked calls, as kernels on any device see them. */
#pragma once

#include "core/layout_view.h"
#include "thinmat.h"

/* Of an element of a tensor of rank 4. */
HOST_DEVICE int64_t offset_in(const thin_tensor *stack, int64_t batch, int64_t plane, int64_t row,
                              int64_t column) {
  return batch * stack->strides[0] + plane * stack->strides[1] + row * stack->strides[2] +
         column * stack->strides[3];
}

/* A row's slots are consecutive, so finding them needs no load. */
HOST_DEVICE int first_slot_of(const layout_view *layout, int batch, const line_work *row) {
  return row->slot_base + (int)(row->entries - layout_entries(layout, BY_ROW, batch));
}

/* Every mode and transposition is one product: out[i, j] = sum over k of own[i, k] * other[j, k], where the
 * layout's lines cut i into blocks. The tensors are [batch, head or slot, first index, second index].
 *
 * Either `own` is packed, and a line's entries say which k count. Or the product is sampled: `out` is packed,
 * and the entries say which j are wanted. When `own` is packed, the dense sizes may end inside a block. */
typedef struct {
  layout_view layout;
  thin_tensor own, other, out;
  thin_tensor bias;      /* [i]; its data is null when there is none */
  thin_tensor awkward_x; /* if it has data, a GPU first copies this matrix to be `other` */
  thin_activation activation;
  layout_side side;
  int32_t batch, heads;
  bool is_sampled;
  bool is_weight; /* `own` and the layout are a packed weight's, so they may be read early */
} block_product;

enum { MAX_MASKS = 3 };

/* Forward: out = softmax(scale * in + masks). Backward: out = scale * y * (in - sum of y * in). */
typedef struct {
  layout_view layout;
  thin_tensor in, out, y;
  thin_tensor masks[MAX_MASKS]; /* each broadcast to [batch, heads, M, N] */
  int32_t mask_count, batch, heads;
  float scale;
  bool is_backward, is_causal;
  bool is_aligned; /* the rows of every block are contiguous, and aligned to 16 bytes */
  bool mask_is_aligned[MAX_MASKS];
} softmax_problem;

/* A GPU block normalises a group of rows. In each of their blocks, a lane has one run of elements, and it
 * can keep SOFTMAX_KEPT runs in registers. */
enum { SOFTMAX_MAX_WARPS = 16, SOFTMAX_RUN = 8, SOFTMAX_KEPT = 4, SOFTMAX_GROUP_ELEMENTS = 32 * SOFTMAX_RUN };
