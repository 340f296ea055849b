/* thin_prune, thin_pack, thin_pack_quantized, thin_unpack, thin_export and thin_import for 2:4: each checks
 * its arguments and describes one conversion. */
#include <inttypes.h>

#include "core/dtype.h"
#include "core/status.h"
#include "core/tensor.h"
#include "two_four/format/convert.h"
#include "two_four/two_four.h"

enum { EXPERT_ALIGNMENT = 128 };                              /* a cache line of the GPU */
enum { MAX_EXACT_COLUMNS = INT32_MAX / (128 * 128) / 2 * 4 }; /* no int32 sum of this many can overflow */

static bool is_one_of(thin_dtype dtype, unsigned dtypes) {
  return dtype_bytes(dtype) != 0 && dtypes & DTYPE_BIT(dtype);
}

static bool is_group_size(int64_t size) {
  return size == 32 || size == 64 || size == 128 || size == THIN_WHOLE_ROW;
}

/* The type of the values in a dense tensor. */
static thin_dtype element_dtype(const thin_packed *packed) {
  return packed->group_size ? THIN_I8 : two_four_value_dtype(packed);
}

/* The bytes of this many rows, without any scales that follow the last row. */
static int64_t values_bytes(const thin_packed *packed, int64_t rows) {
  const packed_form form = two_four_form(packed);
  if (!packed->group_size)
    return units_bytes(form, rows, packed->columns, dtype_bytes(two_four_value_dtype(packed)));
  if (form == FORM_PANELS) return int4_panels_bytes(rows, packed->columns);
  return int4_bytes(form, rows, packed->columns, packed->group_size, dtype_bytes(packed->dtype));
}

static bool can_lean(const thin_context *context, const thin_packed *packed) {
  return context->cuda && packed->quantizes_x && packed->value_dtype == THIN_F8_E4M3;
}

/* Of a weight that is no stack, and has its form. */
static size_t matrix_bytes(const thin_packed *packed) {
  if (packed->group_size) {
    return (size_t)int4_bytes(two_four_form(packed), packed->rows, packed->columns, packed->group_size,
                              dtype_bytes(packed->dtype));
  }
  return (size_t)values_bytes(packed, packed->rows) +
         (packed->value_dtype ? (size_t)packed->rows * sizeof(float) : 0);
}

thin_packed two_four_first_expert(const thin_packed *packed) {
  thin_packed first = *packed;
  if (!packed->experts) return first;
  first.experts = 0;
  first.rows /= packed->experts;
  first.bytes = (size_t)round_up((int64_t)matrix_bytes(&first), EXPERT_ALIGNMENT);
  return first;
}

/* Fills in the form and the bytes from the rest. */
static thin_packed with_form(const thin_context *context, thin_packed made) {
  const packed_form eight_bit = made.quantizes_x ? FORM_W8A8_SLABS : FORM_W8_SLABS;
  const packed_form slabs = made.group_size ? FORM_W4_SLABS : made.value_dtype ? eight_bit : FORM_SLABS;
  made.form = (context->cuda ? slabs : FORM_PANELS) | (can_lean(context, &made) ? made.form & FORM_LEANS : 0);
  made.bytes = made.experts ? (size_t)made.experts * two_four_first_expert(&made).bytes : matrix_bytes(&made);
  return made;
}

thin_packed two_four_describe(const thin_context *context, thin_dtype dtype, int64_t rows, int64_t columns) {
  return with_form(context, (thin_packed){.size = sizeof(thin_packed),
                                          .pattern = THIN_2_4,
                                          .dtype = dtype,
                                          .rows = rows,
                                          .columns = columns});
}

linear_part two_four_part(const thin_packed *weight, int64_t first_row, int64_t rows) {
  linear_part part = {.rows = rows};
  if (!weight->data) return part;
  const char *data = weight->data, *scales = data + values_bytes(weight, weight->rows);
  part.weight = data + values_bytes(weight, first_row);
  if (is_one_of(weight->value_dtype, DTYPES_8_BIT)) part.scale = (const float *)scales + first_row;
  if (weight->group_size && two_four_form(weight) == FORM_PANELS) {
    part.int4_scales =
        scales + first_row * scales_along(weight->columns, weight->group_size) * dtype_bytes(weight->dtype);
  }
  return part;
}

static bool has_whole_experts(const thin_packed *packed) {
  return packed->rows % larger(packed->experts, 1) == 0;
}

static bool is_size(int64_t size) { return size >= 0 && size <= THIN_MAX_SIZE; }

static bool has_known_values(const thin_packed *weight) {
  if (weight->group_size)
    return weight->value_dtype == THIN_I4 && is_group_size(weight->group_size) && !weight->quantizes_x;
  return !(weight->value_dtype || weight->quantizes_x) || is_one_of(weight->value_dtype, DTYPES_8_BIT);
}

thin_status two_four_check_packed(const thin_context *context, const thin_packed *packed,
                                  thin_packed *weight) {
  *weight = *packed;
  if (!is_size(weight->rows) || !is_size(weight->columns) || !is_one_of(weight->dtype, DTYPES_FLOAT) ||
      !has_known_values(weight) || !has_whole_experts(weight)) {
    return FAIL_UNFILLED();
  }
  thin_packed expected = with_form(context, *weight);
  TRY(check_form(weight, expected.form));
  TRY(check_storage(weight, expected.bytes));
  weight->bytes = expected.bytes;
  return THIN_OK;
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
  if (is_one_of(values->dtype, DTYPES_FLOAT)) return view;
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

/* The descriptor of a quantised weight, with the choices that the caller made in `given`. */
static thin_status describe_quantized(const thin_context *context, const thin_tensor *values, int64_t columns,
                                      const thin_packed *given, thin_packed *made) {
  if (!is_one_of(given->dtype, DTYPES_FLOAT)) {
    return FAIL(THIN_INVALID, "the dtype of a quantised weight's x and y is %s; expected fp32, fp16 or bf16",
                dtype_name(given->dtype));
  }
  if (given->quantizes_x != 0 && given->quantizes_x != 1)
    return FAIL(THIN_INVALID, "quantizes_x is %d; expected 0 or 1", given->quantizes_x);
  if (given->group_size && !is_group_size(given->group_size)) {
    return FAIL(THIN_INVALID, "group_size is %" PRId64 "; expected 32, 64, 128, or -1 for the whole row",
                given->group_size);
  }
  if (given->group_size && given->quantizes_x) return FAIL(THIN_INVALID, "quantizes_x needs an 8-bit weight");
  if (context->cuda && given->dtype == THIN_F32) {
    return FAIL(THIN_UNSUPPORTED, "x and y would be fp32, and a GPU takes them in fp16 or bf16");
  }
  if (given->quantizes_x && values->dtype == THIN_I8 && columns > MAX_EXACT_COLUMNS) {
    return FAIL(THIN_UNSUPPORTED, "an int8 sum over %" PRId64 " columns could overflow; the limit is %d",
                columns, MAX_EXACT_COLUMNS);
  }
  if (given->quantizes_x && values->dtype == THIN_F8_E4M3 && context->cuda &&
      !context_runs(context, TARGET_SM90)) {
    return FAIL(THIN_UNSUPPORTED,
                "fp8 activations need a Hopper GPU; %s takes int8, or fp8 for the weights alone",
                context->description);
  }
  *made = two_four_describe(context, given->dtype, values->shape[0], columns);
  made->value_dtype = given->group_size ? THIN_I4 : values->dtype;
  made->group_size = given->group_size;
  made->quantizes_x = given->quantizes_x;
  *made = with_form(context, *made);
  return THIN_OK;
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

thin_status two_four_adopt_storage(const thin_packed *given, thin_packed *made) {
  if (given->experts != made->experts) return FAIL(THIN_UNSUPPORTED, "this call makes no stack of experts");
  if (!made->value_dtype) TRY(check_unquantized(given, NULL));
  if (given->data) TRY(check_storage(given, made->bytes));
  made->data = given->data;
  return THIN_OK;
}

/* Makes a described weight a stack, if the caller asked for one, and gives it the caller's memory. */
static thin_status adopt_choices(const thin_context *context, const thin_packed *given, thin_packed *made) {
  made->experts = given->experts;
  if (!has_whole_experts(made)) {
    return FAIL(THIN_INVALID, "%" PRId64 " rows cannot be shared by %" PRId64 " experts", made->rows,
                made->experts);
  }
  *made = with_form(context, *made);
  return two_four_adopt_storage(given, made);
}

/* Without memory there is nothing to compute, but a plan is still filled in. */
static thin_status pack_from(const thin_context *context, weight_view from, thin_packed *made,
                             const thin_call *call) {
  bool leans = false;
  if (can_lean(context, made) && made->rows > 0) {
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
  TRY(adopt_choices(context, packed, &made));
  if (made.data) TRY(check_outside_weight(weight, "weight", &made));
  *packed = made;
  return pack_from(context, dense_view(weight), packed, call);
}

static thin_status pack_quantized(const thin_context *context, const thin_tensor *values,
                                  const thin_tensor *scale, thin_packed *packed, const thin_call *call) {
  thin_packed made;
  if (packed->group_size) TRY(check_tensor(values, "values", 2, DTYPE_BIT(THIN_I8)));
  TRY(describe_quantized(context, values, values->shape[1], packed, &made));
  TRY(check_scale(scale, &made));
  TRY(adopt_choices(context, packed, &made));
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
  if (!is_size(from->columns))
    return FAIL(THIN_INVALID, "columns is %" PRId64 "; expected 0 to 2^30", from->columns);
  thin_packed made = two_four_describe(context, from->values.dtype, from->values.shape[0], from->columns);
  TRY(!is_one_of(from->values.dtype, DTYPES_FLOAT)
          ? describe_quantized(context, &from->values, from->columns, packed, &made)
          : check_device_takes(context, &from->values, "values"));
  TRY(check_stored(from, &made));
  TRY(adopt_choices(context, packed, &made));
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
