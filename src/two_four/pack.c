/* thin_prune, thin_pack, thin_unpack, thin_export and thin_import for 2:4: each checks its arguments and
 * describes one conversion. */
#include <inttypes.h>

#include "core/dtype.h"
#include "core/status.h"
#include "core/tensor.h"
#include "two_four/convert.h"
#include "two_four/two_four.h"
#include "two_four/weights.h"

enum { PACKED_ALIGNMENT = 16 };

static thin_status check_pattern(thin_pattern pattern) {
  return pattern == THIN_2_4 ? THIN_OK : FAIL(THIN_INVALID, "%d is not a pattern", (int)pattern);
}

thin_packed two_four_describe(const thin_context *context, thin_dtype dtype, int64_t rows, int64_t columns) {
  int64_t bytes = context->cuda
                      ? divide_up(rows, SLAB_ROWS) * slabs_along(columns) * SLAB_BYTES
                      : divide_up(rows, PANEL_ROWS) * blocks_along(columns) * block_bytes(dtype_bytes(dtype));
  return (thin_packed){.size = sizeof(thin_packed),
                       .pattern = THIN_2_4,
                       .dtype = dtype,
                       .rows = rows,
                       .columns = columns,
                       .form = context->cuda ? FORM_SLABS : FORM_PANELS,
                       .bytes = (size_t)bytes};
}

static thin_status check_storage(const thin_packed *packed, size_t needed) {
  if (needed == 0) return THIN_OK;
  if (!packed->data) return FAIL(THIN_INVALID, "the packed weight has no data");
  if (packed->bytes < needed) {
    return FAIL(THIN_INVALID, "the packed weight needs %zu bytes, and has %zu", needed, packed->bytes);
  }
  if (!is_aligned(packed->data, PACKED_ALIGNMENT)) {
    return FAIL(THIN_INVALID, "the packed weight is not aligned to %d bytes", PACKED_ALIGNMENT);
  }
  return THIN_OK;
}

static bool is_size(int64_t size) { return size >= 0 && size <= THIN_MAX_SIZE; }

thin_status two_four_check_packed(const thin_context *context, const thin_packed *packed,
                                  thin_packed *weight) {
  TRY(check_context(context));
  if (!packed) return FAIL(THIN_INVALID, "the packed weight is null");
  TRY(READ_STRUCT(weight, packed));
  if (weight->pattern != THIN_2_4 || !is_size(weight->rows) || !is_size(weight->columns) ||
      dtype_bytes(weight->dtype) == 0 || !(DTYPES_FLOAT & DTYPE_BIT(weight->dtype))) {
    return FAIL(THIN_INVALID, "the packed weight's descriptor was not filled in by thin_pack or thin_import");
  }
  thin_packed expected = two_four_describe(context, weight->dtype, weight->rows, weight->columns);
  if (weight->form != expected.form) {
    return FAIL(THIN_INVALID, "the weight was packed for another kind of device, or by another release");
  }
  TRY(check_storage(weight, expected.bytes));
  weight->bytes = expected.bytes;
  return THIN_OK;
}

thin_status two_four_check_apart(const thin_tensor *output, const char *name, const thin_packed *weight) {
  thin_tensor bytes = thin_vector(weight->data, THIN_U8, (int64_t)weight->bytes);
  return check_apart(output, name, &bytes, "the packed weight");
}

static weight_view dense_view(const thin_tensor *dense) {
  return (weight_view){.layout = LAYOUT_DENSE,
                       .data = dense->data,
                       .row_stride = dense->strides[0],
                       .column_stride = dense->strides[1]};
}

static weight_view stored_view(const thin_stored *stored) {
  weight_view view = dense_view(&stored->values);
  view.layout = LAYOUT_STORED;
  view.mask = stored->mask.data;
  view.mask_row_stride = stored->mask.strides[0];
  view.mask_column_stride = stored->mask.strides[1];
  return view;
}

static weight_view packed_view(const thin_packed *packed) {
  return (weight_view){.layout = packed->form == FORM_SLABS ? LAYOUT_SLABS : LAYOUT_PANELS,
                       .data = packed->data};
}

static thin_status convert(const thin_context *context, const thin_packed *shape, weight_view from,
                           weight_view to, const thin_call *call) {
  conversion job = {.from = from,
                    .to = to,
                    .rows = shape->rows,
                    .columns = shape->columns,
                    .padded_rows = shape->rows,
                    .chunks_along = divide_up(shape->columns, CHUNK_COLUMNS),
                    .element_bytes = dtype_bytes(shape->dtype)};
  if (to.layout == LAYOUT_SLABS) {
    job.padded_rows = round_up(job.rows, SLAB_ROWS);
    job.chunks_along = slabs_along(job.columns) * (SLAB_COLUMNS / CHUNK_COLUMNS);
  } else if (to.layout == LAYOUT_PANELS) {
    job.padded_rows = round_up(job.rows, PANEL_ROWS);
    job.chunks_along = blocks_along(job.columns) * (BLOCK_COLUMNS / CHUNK_COLUMNS);
  }
  return dispatch(&two_four_convert, context, shape->dtype, job.rows && job.chunks_along ? &job : NULL, call);
}

static thin_status check_weight(const thin_context *context, const thin_tensor *weight, const char *name) {
  TRY(check_context(context));
  TRY(check_tensor(weight, name, 2, DTYPES_FLOAT));
  if (context->cuda && weight->dtype == THIN_F32) {
    return FAIL(THIN_UNSUPPORTED, "%s is fp32, and a GPU takes 2:4 weights in fp16 or bf16", name);
  }
  return THIN_OK;
}

static thin_status check_stored(const thin_stored *stored, const thin_packed *shape) {
  TRY(check_matrix(&stored->values, "values", shape->dtype, shape->rows, 2 * divide_up(shape->columns, 4)));
  return check_matrix(&stored->mask, "mask", THIN_U8, shape->rows, divide_up(shape->columns, 8));
}

thin_status two_four_adopt_storage(const thin_packed *packed, thin_packed *made) {
  if (!packed) return FAIL(THIN_INVALID, "packed is null");
  thin_packed given;
  TRY(READ_STRUCT(&given, packed));
  TRY(check_pattern(given.pattern));
  if (given.data) TRY(check_storage(&given, made->bytes));
  made->data = given.data;
  return THIN_OK;
}

static thin_status pack_from(const thin_context *context, weight_view from, const thin_packed *made,
                             thin_packed *packed, const thin_call *call) {
  if (made->data) TRY(convert(context, made, from, packed_view(made), call));
  WRITE_STRUCT(packed, made);
  return THIN_OK;
}

thin_status two_four_prune_weight(const thin_context *context, const thin_tensor *weight,
                                  const thin_tensor *pruned, const thin_prune_options *options,
                                  const thin_call *call) {
  thin_prune_options settings;
  TRY(READ_STRUCT(&settings, options));
  if (settings.pattern) TRY(check_pattern(settings.pattern));
  if (settings.sparsity != 0) return FAIL(THIN_INVALID, "2:4 takes no sparsity, since it always zeroes half");
  TRY(check_context(context));
  TRY(check_tensor(weight, "weight", 2, DTYPES_FLOAT));
  thin_packed shape = two_four_describe(context, weight->dtype, weight->shape[0], weight->shape[1]);
  TRY(check_matrix(pruned, "pruned", shape.dtype, shape.rows, shape.columns));
  TRY(check_writable(pruned, "pruned"));
  if (!tensors_are_the_same(weight, pruned)) TRY(check_apart(pruned, "pruned", weight, "weight"));
  return convert(context, &shape, dense_view(weight), dense_view(pruned), call);
}

thin_status two_four_pack_weight(const thin_context *context, const thin_tensor *weight, thin_packed *packed,
                                 const thin_call *call) {
  TRY(check_weight(context, weight, "weight"));
  thin_packed made = two_four_describe(context, weight->dtype, weight->shape[0], weight->shape[1]);
  TRY(two_four_adopt_storage(packed, &made));
  if (made.data) TRY(two_four_check_apart(weight, "weight", &made));
  return pack_from(context, dense_view(weight), &made, packed, call);
}

thin_status two_four_import_weight(const thin_context *context, const thin_stored *stored,
                                   thin_packed *packed, const thin_call *call) {
  if (!stored) return FAIL(THIN_INVALID, "stored is null");
  thin_stored from;
  TRY(READ_STRUCT(&from, stored));
  TRY(check_weight(context, &from.values, "values"));
  if (!is_size(from.columns))
    return FAIL(THIN_INVALID, "columns is %" PRId64 "; expected 0 to 2^30", from.columns);
  thin_packed made = two_four_describe(context, from.values.dtype, from.values.shape[0], from.columns);
  TRY(check_stored(&from, &made));
  TRY(two_four_adopt_storage(packed, &made));
  if (made.data) {
    TRY(two_four_check_apart(&from.values, "values", &made));
    TRY(two_four_check_apart(&from.mask, "mask", &made));
  }
  return pack_from(context, stored_view(&from), &made, packed, call);
}

static thin_status check_destination(const thin_tensor *output, const char *name, const thin_packed *source) {
  TRY(check_writable(output, name));
  return two_four_check_apart(output, name, source);
}

thin_status two_four_unpack_weight(const thin_context *context, const thin_packed *packed,
                                   const thin_tensor *weight, const thin_call *call) {
  thin_packed from;
  TRY(two_four_check_packed(context, packed, &from));
  TRY(check_matrix(weight, "weight", from.dtype, from.rows, from.columns));
  TRY(check_destination(weight, "weight", &from));
  return convert(context, &from, packed_view(&from), dense_view(weight), call);
}

thin_status two_four_export_weight(const thin_context *context, const thin_packed *packed,
                                   const thin_stored *stored, const thin_call *call) {
  thin_packed from;
  TRY(two_four_check_packed(context, packed, &from));
  if (!stored) return FAIL(THIN_INVALID, "stored is null");
  thin_stored to;
  TRY(READ_STRUCT(&to, stored));
  if (to.columns != from.columns) {
    return FAIL(THIN_INVALID, "columns is %" PRId64 "; the weight has %" PRId64, to.columns, from.columns);
  }
  TRY(check_stored(&to, &from));
  TRY(check_destination(&to.values, "values", &from));
  TRY(check_destination(&to.mask, "mask", &from));
  TRY(check_apart(&to.values, "values", &to.mask, "mask"));
  return convert(context, &from, packed_view(&from), stored_view(&to), call);
}
