#include "two_four/descriptor.h"

#include <inttypes.h>

#include "core/dtype.h"
#include "core/status.h"

enum { EXPERT_ALIGNMENT = 128 };                              /* a cache line of the GPU */
enum { MAX_EXACT_COLUMNS = INT32_MAX / (128 * 128) / 2 * 4 }; /* no int32 sum of this many can overflow */

static bool is_one_of(thin_dtype dtype, unsigned dtypes) {
  return dtype_bytes(dtype) != 0 && dtypes & DTYPE_BIT(dtype);
}

static bool is_group_size(int64_t size) {
  return size == 32 || size == 64 || size == 128 || size == THIN_WHOLE_ROW;
}

/* The bytes of this many rows, without any scales that follow the last row. */
static int64_t values_bytes(const thin_packed *packed, int64_t rows) {
  const packed_form form = two_four_form(packed);
  if (!packed->group_size)
    return units_bytes(form, rows, packed->columns, dtype_bytes(two_four_value_dtype(packed)));
  if (form == FORM_PANELS) return int4_panels_bytes(rows, packed->columns);
  return int4_bytes(form, rows, packed->columns, packed->group_size, dtype_bytes(packed->dtype));
}

bool two_four_can_lean(const thin_context *context, const thin_packed *packed) {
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
  made.form = (context->cuda ? slabs : FORM_PANELS) |
              (two_four_can_lean(context, &made) ? made.form & FORM_LEANS : 0);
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

thin_status two_four_describe_quantized(const thin_context *context, const thin_tensor *values,
                                        int64_t columns, const thin_packed *given, thin_packed *made) {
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

thin_status two_four_adopt_storage(const thin_packed *given, thin_packed *made) {
  if (given->experts != made->experts) return FAIL(THIN_UNSUPPORTED, "this call makes no stack of experts");
  if (!made->value_dtype) TRY(check_unquantized(given, NULL));
  if (given->data) TRY(check_storage(given, made->bytes));
  made->data = given->data;
  return THIN_OK;
}

thin_status two_four_adopt_choices(const thin_context *context, const thin_packed *given, thin_packed *made) {
  made->experts = given->experts;
  if (!has_whole_experts(made)) {
    return FAIL(THIN_INVALID, "%" PRId64 " rows cannot be shared by %" PRId64 " experts", made->rows,
                made->experts);
  }
  *made = with_form(context, *made);
  return two_four_adopt_storage(given, made);
}
