/* thin_prune, thin_pack, thin_pack_quantized, thin_unpack, thin_export and thin_import for 2:4: each checks
 * its arguments and describes one conversion. */
#include <inttypes.h>

#include "core/dtype.h"
#include "core/status.h"
#include "core/tensor.h"
#include "two_four/format/convert.h"
#include "two_four/two_four.h"

/* The type of the values in a dense tensor. */
static thin_dtype element_dtype(const thin_packed *packed) {
  return packed->group_size ? THIN_I8 : two_four_value_dtype(packed);
}

static weight_view dense_view(const thin_tensor *dense) {
  return (weight_view){.layout = LAYOUT_DENSE,
                       .dtype = dense->dtype,
                       .data = dense->data,
                       .row_stride = dense->strides[0],
                       .column_stride = dense->strides[1]};
}

/* `scale` counts only for quantised values. */
static weight_view scaled_view(const thin_tensor *values, const thin_tensor *scale) {
  weight_view view = dense_view(values);
  if (DTYPES_FLOAT & DTYPE_BIT(values->dtype)) return view;
  view.scale = scale->data;
  view.scale_stride = scale->strides[0];
  view.scale_column_stride = scale->rank == 2 ? scale->strides[1] : 0;
  return view;
}

static weight_view stored_view(const thin_stored *stored) {
  weight_view view = scaled_view(&stored->values, &stored->scale);
  view.layout = LAYOUT_STORED;
  view.mask = stored->mask.data;
  view.mask_row_stride = stored->mask.strides[0];
  view.mask_column_stride = stored->mask.strides[1];
  return view;
}

static weight_view packed_view(const thin_packed *packed) {
  const thin_packed first = two_four_first_expert(packed);
  return (weight_view){.layout = LAYOUT_PACKED,
                       .form = two_four_form(packed),
                       .data = packed->data,
                       .scale = (void *)two_four_part(&first, 0, first.rows).scale,
                       .scale_stride = 1};
}

static thin_status convert(const thin_context *context, const thin_packed *shape, weight_view from,
                           weight_view to, const thin_call *call) {
  const thin_packed first = two_four_first_expert(shape);
  conversion job = {.from = from,
                    .to = to,
                    .experts = shape->experts,
                    .expert_bytes = (int64_t)first.bytes,
                    .rows = first.rows,
                    .columns = shape->columns,
                    .padded_rows = first.rows,
                    .chunks_along = larger(divide_up(shape->columns, CHUNK_COLUMNS), to.scale != NULL),
                    .dtype = element_dtype(shape),
                    .element_bytes = dtype_bytes(element_dtype(shape)),
                    .group_size = shape->group_size,
                    .scale_dtype = shape->dtype};
  if (to.form == FORM_PANELS) {
    job.padded_rows = round_up(job.rows, PANEL_ROWS);
    job.chunks_along = blocks_along(job.columns) * (BLOCK_COLUMNS / CHUNK_COLUMNS);
  } else if (to.layout == LAYOUT_PACKED) {
    job.padded_rows = round_up(job.rows, SLAB_ROWS);
    job.chunks_along = steps_along(to.form, job.columns) * (SLAB_COLUMNS_OF(to.form) / CHUNK_COLUMNS);
  }
  return dispatch(&two_four_convert_table, context, job.dtype, job.rows && job.chunks_along ? &job : NULL,
                  call);
}

static thin_status check_device_takes(const thin_context *context, const thin_tensor *weight,
                                      const char *name) {
  if (!context->cuda || weight->dtype != THIN_F32) return THIN_OK;
  return FAIL(THIN_UNSUPPORTED, "%s is fp32, and a GPU takes 2:4 weights in fp16 or bf16", name);
}

static thin_status check_scale(const thin_tensor *scale, const thin_packed *shape) {
  if (!shape->group_size) return check_vector(scale, "scale", THIN_F32, shape->rows);
  return check_matrix(scale, "scale", shape->dtype, shape->rows,
                      scales_along(shape->columns, shape->group_size));
}

static thin_status check_stored(const thin_stored *stored, const thin_packed *shape) {
  const int64_t groups = divide_up(shape->columns, 4);
  TRY(shape->group_size
          ? check_matrix(&stored->values, "values", THIN_U8, shape->rows, groups)
          : check_matrix(&stored->values, "values", two_four_value_dtype(shape), shape->rows, 2 * groups));
  TRY(shape->value_dtype ? check_scale(&stored->scale, shape) : check_unquantized(shape, stored));
  return check_matrix(&stored->mask, "mask", THIN_U8, shape->rows, divide_up(shape->columns, 8));
}

/* Without memory there is nothing to compute, but a plan is still filled in. */
static thin_status pack_from(const thin_context *context, weight_view from, thin_packed *made,
                             const thin_call *call) {
  bool leans = false;
  if (two_four_can_lean(context, made) && made->rows > 0) {
    const conversion job = {from,
                            .rows = made->rows,
                            .columns = made->columns,
                            .chunks_along = divide_up(made->columns, CHUNK_COLUMNS),
                            .dtype = THIN_F8_E4M3,
                            .element_bytes = 1,
                            .leans = &leans};
    TRY(dispatch(&two_four_convert_table, context, job.dtype, &job, call));
  }
  TRY(made->data ? convert(context, made, from, packed_view(made), call)
                 : dispatch(&two_four_convert_table, context, element_dtype(made), NULL, call));
  if (leans) made->form |= FORM_LEANS;
  return THIN_OK;
}

static thin_status prune(const thin_context *context, const thin_tensor *weight, const thin_tensor *pruned,
                         const thin_prune_options *settings, const thin_call *call) {
  if (settings->sparsity != 0)
    return FAIL(THIN_INVALID, "2:4 takes no sparsity, since it always zeroes half");
  thin_packed shape = two_four_describe(context, weight->dtype, weight->shape[0], weight->shape[1]);
  return convert(context, &shape, dense_view(weight), dense_view(pruned), call);
}

static thin_status pack(const thin_context *context, const thin_tensor *weight, thin_packed *packed,
                        const thin_call *call) {
  TRY(check_device_takes(context, weight, "weight"));
  thin_packed made = two_four_describe(context, weight->dtype, weight->shape[0], weight->shape[1]);
  TRY(two_four_adopt_choices(context, packed, &made));
  if (made.data) TRY(check_outside_weight(weight, "weight", &made));
  *packed = made;
  return pack_from(context, dense_view(weight), packed, call);
}

static thin_status pack_quantized(const thin_context *context, const thin_tensor *values,
                                  const thin_tensor *scale, thin_packed *packed, const thin_call *call) {
  thin_packed made;
  if (packed->group_size) TRY(check_tensor(values, "values", 2, DTYPE_BIT(THIN_I8)));
  TRY(two_four_describe_quantized(context, values, values->shape[1], packed, &made));
  TRY(check_scale(scale, &made));
  TRY(two_four_adopt_choices(context, packed, &made));
  if (made.data) {
    TRY(check_outside_weight(values, "values", &made));
    TRY(check_outside_weight(scale, "scale", &made));
  }
  *packed = made;
  return pack_from(context, scaled_view(values, scale), packed, call);
}

static thin_status import_stored(const thin_context *context, const thin_stored *from, thin_packed *packed,
                                 const thin_call *call) {
  TRY(check_tensor(&from->values, "values", 2,
                   packed->group_size ? DTYPE_BIT(THIN_U8) : DTYPES_FLOAT | DTYPES_8_BIT));
  if (from->columns < 0 || from->columns > THIN_MAX_SIZE)
    return FAIL(THIN_INVALID, "columns is %" PRId64 "; expected 0 to 2^30", from->columns);
  thin_packed made = two_four_describe(context, from->values.dtype, from->values.shape[0], from->columns);
  TRY(DTYPES_FLOAT & DTYPE_BIT(from->values.dtype)
          ? check_device_takes(context, &from->values, "values")
          : two_four_describe_quantized(context, &from->values, from->columns, packed, &made));
  TRY(check_stored(from, &made));
  TRY(two_four_adopt_choices(context, packed, &made));
  if (made.data) {
    TRY(check_outside_weight(&from->values, "values", &made));
    TRY(check_outside_weight(&from->mask, "mask", &made));
    if (made.value_dtype) TRY(check_outside_weight(&from->scale, "scale", &made));
  }
  *packed = made;
  return pack_from(context, stored_view(from), packed, call);
}

static thin_status unpack(const thin_context *context, const thin_packed *packed, const thin_tensor *weight,
                          const thin_call *call) {
  thin_packed from;
  TRY(two_four_check_packed(context, packed, &from));
  TRY(check_tensor(weight, "weight", 2, DTYPE_BIT(from.dtype) | DTYPE_BIT(element_dtype(&from))));
  TRY(check_matrix(weight, "weight", weight->dtype, from.rows, from.columns));
  TRY(check_destination(weight, "weight", &from));
  return convert(context, &from, packed_view(&from), dense_view(weight), call);
}

static thin_status export_stored(const thin_context *context, const thin_packed *packed,
                                 const thin_stored *to, const thin_call *call) {
  thin_packed from;
  TRY(two_four_check_packed(context, packed, &from));
  if (to->columns != from.columns) {
    return FAIL(THIN_INVALID, "columns is %" PRId64 "; the weight has %" PRId64, to->columns, from.columns);
  }
  TRY(check_stored(to, &from));
  TRY(check_destination(&to->values, "values", &from));
  TRY(check_destination(&to->mask, "mask", &from));
  TRY(check_apart(&to->values, "values", &to->mask, "mask"));
  if (from.value_dtype) {
    TRY(check_destination(&to->scale, "scale", &from));
    TRY(check_apart(&to->scale, "scale", &to->values, "values"));
    TRY(check_apart(&to->scale, "scale", &to->mask, "mask"));
  }
  return convert(context, &from, packed_view(&from), stored_view(to), call);
}

const weight_format two_four_format = {prune,         pack,          pack_quantized, unpack,
                                       export_stored, import_stored, two_four_linear};
