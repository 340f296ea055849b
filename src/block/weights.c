/* The calls on block weights: check, choose, launch. The packed bytes are the kept blocks, their layout, and
 * its mask. */
#include <inttypes.h>

#include "block/convert.h"
#include "core/dtype.h"
#include "core/status.h"
#include "core/tensor.h"
#include "cuda/host/launch.h"

/* Values of thin_packed.form. Change them when these bytes, or a layout's, change. Both devices have the same
 * bytes, but neither can read the other's memory. */
enum { FORM_CPU_BLOCKS = 0xB001, FORM_GPU_BLOCKS = 0xB002 };

static int64_t form_for(const thin_context *context) {
  return context->cuda ? FORM_GPU_BLOCKS : FORM_CPU_BLOCKS;
}

typedef struct {
  thin_packed packed;
  thin_tensor values, mask;
  layout_view layout;
} block_weight;

/* Completes the descriptor from its pattern, type, sizes and blocks, and finds the parts in its data. */
static thin_status describe(block_weight *w) {
  thin_packed *packed = &w->packed;
  const int64_t block = packed->pattern;
  if (packed->rows < 1 || packed->columns < 1 || larger(packed->rows, packed->columns) > THIN_MAX_SIZE) {
    return FAIL(THIN_INVALID, "a block weight's sizes are from 1 to 2^30, not [%" PRId64 ", %" PRId64 "]",
                packed->rows, packed->columns);
  }
  const int64_t rows = divide_up(packed->rows, block), columns = divide_up(packed->columns, block);
  thin_layout layout = {.block = block, .capacity = packed->blocks, .shape = {1, 1, rows, columns}};
  TRY(check_layout_sizes(&layout));
  const size_t value_bytes = (size_t)(packed->blocks * block * block * dtype_bytes(packed->dtype));
  layout.data = (void *)((uintptr_t)packed->data + value_bytes);
  const size_t layout_bytes = view_layout(&layout, &w->layout);
  w->values = (thin_tensor){
      packed->data, packed->dtype, 3, {packed->blocks, block, block}, {block * block, block, 1}};
  w->mask = thin_matrix((void *)((uintptr_t)layout.data + layout_bytes), THIN_U8, rows, columns);

  const size_t needed = value_bytes + layout_bytes + (size_t)(rows * columns);
  if (packed->data) TRY(check_storage(packed, needed));
  packed->bytes = needed;
  return THIN_OK;
}

static thin_status open_weight(const thin_context *context, const thin_packed *packed, block_weight *w) {
  if (!packed->data || packed->dtype < THIN_F32 || packed->dtype > THIN_BF16) return FAIL_UNFILLED();
  TRY(check_form(packed, form_for(context)));
  TRY(check_unquantized(packed, NULL));
  w->packed = *packed;
  return describe(w);
}

static convert_problem conversion_of(const block_weight *w, convert_goal goal, const thin_tensor *from,
                                     const thin_tensor *to) {
  return (convert_problem){goal, .steps = {.block = (int32_t)w->packed.pattern,
                                           .rows = w->packed.rows,
                                           .columns = w->packed.columns,
                                           .from = *from,
                                           .to = *to,
                                           .mask = w->mask,
                                           .layout = w->layout}};
}

/* A weight of this shape that has no blocks or memory yet. */
static thin_status outline(block_weight *w, thin_pattern pattern, thin_dtype dtype, int64_t rows,
                           int64_t columns) {
  w->packed = (thin_packed){sizeof(thin_packed), pattern, dtype, rows, columns, .data = NULL};
  return describe(w);
}

static thin_status prune(const thin_context *context, const thin_tensor *weight, const thin_tensor *pruned,
                         const thin_prune_options *settings, const thin_call *call) {
  TRY(check_sparsity(settings->sparsity));
  block_weight w;
  TRY(outline(&w, settings->pattern, weight->dtype, weight->shape[0], weight->shape[1]));
  convert_problem problem = conversion_of(&w, PRUNE_BLOCKS, weight, pruned);
  const int64_t blocks = blocks_in_mask(&problem.steps);
  if (blocks > THIN_MAX_SIZE) return FAIL(THIN_UNSUPPORTED, "weight has more than 2^30 blocks");
  problem.steps.kept = blocks - llround(settings->sparsity * (double)blocks);
  return dispatch(&block_convert_table, context, weight->dtype, &problem, call);
}

/* From a dense weight, or from kept blocks and their mask. */
static thin_status pack_from(const thin_context *context, block_weight *w, const thin_tensor *from,
                             const thin_tensor *mask, thin_packed *packed, const thin_call *call) {
  thin_call how;
  TRY(READ_STRUCT(&how, call));
  convert_problem problem = conversion_of(w, COUNT_KEPT, from, from);
  if (mask) problem.steps.from_mask = *mask;
  problem.count = &w->packed.blocks;
  TRY(dispatch(&block_convert_table, context, from->dtype, &problem, call));
  if (how.plan) return THIN_OK; /* the rest depends on the count */
  if (mask && from->shape[0] != w->packed.blocks) {
    return FAIL(THIN_INVALID, "the mask keeps %" PRId64 " blocks, and the values hold %" PRId64,
                w->packed.blocks, from->shape[0]);
  }
  w->packed.form = form_for(context);
  w->packed.data = packed->data;
  w->packed.bytes = packed->bytes;
  TRY(describe(w));
  if (packed->data) {
    TRY(check_outside_weight(from, mask ? "values" : "weight", &w->packed));
    if (mask) TRY(check_outside_weight(mask, "mask", &w->packed));
    problem = conversion_of(w, PACK_BLOCKS, from, &w->values);
    if (mask) problem.steps.from_mask = *mask;
    TRY(dispatch(&block_convert_table, context, from->dtype, &problem, call));
  }
  *packed = w->packed;
  return THIN_OK;
}

static thin_status pack(const thin_context *context, const thin_tensor *weight, thin_packed *packed,
                        const thin_call *call) {
  TRY(check_unquantized(packed, NULL));
  block_weight w;
  TRY(outline(&w, packed->pattern, weight->dtype, weight->shape[0], weight->shape[1]));
  return pack_from(context, &w, weight, NULL, packed, call);
}

static thin_status check_stored(const thin_stored *stored, const block_weight *w, int64_t blocks) {
  const int64_t block = w->packed.pattern, *shape = stored->values.shape;
  if (shape[0] != blocks || shape[1] != block || shape[2] != block ||
      stored->values.dtype != w->packed.dtype) {
    return FAIL(THIN_INVALID, "values must be %s [%" PRId64 ", %" PRId64 ", %" PRId64 "]",
                dtype_name(w->packed.dtype), blocks, block, block);
  }
  return check_matrix(&stored->mask, "mask", THIN_U8, w->mask.shape[0], w->mask.shape[1]);
}

static thin_status import_stored(const thin_context *context, const thin_stored *from, thin_packed *packed,
                                 const thin_call *call) {
  TRY(check_tensor(&from->values, "values", 3, DTYPES_FLOAT));
  TRY(check_unquantized(packed, from));
  block_weight w;
  TRY(outline(&w, packed->pattern, from->values.dtype, from->rows, from->columns));
  TRY(check_stored(from, &w, from->values.shape[0]));
  return pack_from(context, &w, &from->values, &from->mask, packed, call);
}

static thin_status unpack(const thin_context *context, const thin_packed *packed, const thin_tensor *weight,
                          const thin_call *call) {
  block_weight w;
  TRY(open_weight(context, packed, &w));
  TRY(check_matrix(weight, "weight", w.packed.dtype, w.packed.rows, w.packed.columns));
  TRY(check_destination(weight, "weight", &w.packed));
  const convert_problem problem = conversion_of(&w, UNPACK_BLOCKS, &w.values, weight);
  return dispatch(&block_convert_table, context, w.packed.dtype, &problem, call);
}

static thin_status export_stored(const thin_context *context, const thin_packed *packed,
                                 const thin_stored *to, const thin_call *call) {
  block_weight w;
  TRY(open_weight(context, packed, &w));
  TRY(check_tensor(&to->values, "values", 3, DTYPES_FLOAT));
  TRY(check_unquantized(packed, to));
  if (to->rows != w.packed.rows || to->columns != w.packed.columns)
    return FAIL(THIN_INVALID, "rows and columns must be the weight's: %" PRId64 " and %" PRId64,
                w.packed.rows, w.packed.columns);
  TRY(check_stored(to, &w, w.packed.blocks));
  TRY(check_destination(&to->values, "values", &w.packed));
  TRY(check_destination(&to->mask, "mask", &w.packed));
  TRY(check_apart(&to->values, "values", &to->mask, "mask"));
  convert_problem problem = conversion_of(&w, UNPACK_BLOCKS, &w.values, &to->values);
  problem.steps.from_mask = w.mask;
  problem.steps.mask = to->mask;
  return dispatch(&block_convert_table, context, w.packed.dtype, &problem, call);
}

static thin_status linear(const thin_context *context, const thin_tensor *x, const thin_packed *weight,
                          const thin_tensor *y, const thin_linear_options *options, const thin_call *call) {
  block_weight w;
  TRY(open_weight(context, weight, &w));
  thin_linear_options settings;
  TRY(check_linear(x, &w.packed, y, options, &settings));
  block_product product = {.layout = w.layout,
                           .own = as_stack(&w.values),
                           .other = as_stack(x),
                           .out = transposed(as_stack(y)),
                           .activation = settings.activation,
                           .side = BY_ROW,
                           .batch = 1,
                           .heads = 1,
                           .is_weight = true};
  if (context->cuda && x->dtype != THIN_F32 && !cuda_can_map(x)) {
    const thin_tensor copy = thin_matrix(NULL, x->dtype, x->shape[0], round_up(x->shape[1], 8));
    product.awkward_x = *x;
    product.other = as_stack(&copy);
  }
  if (settings.bias) product.bias = *settings.bias;
  return dispatch(&block_matmul_table, context, w.packed.dtype, tensor_is_empty(y) ? NULL : &product, call);
}

const weight_format block_format = {prune, pack, NULL, unpack, export_stored, import_stored, linear};
