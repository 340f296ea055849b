/* The calls on sparse weights. Each reads its structs, and hands them to the format that owns its pattern. */
#include "block/block.h"
#include "core/dtype.h"
#include "core/tensor.h"
#include "prune/prune.h"
#include "two_four/two_four.h"

static const weight_format *const formats[] = {
    [THIN_2_4] = &two_four_format,  [THIN_BLOCK16] = &block_format,  [THIN_BLOCK32] = &block_format,
    [THIN_BLOCK64] = &block_format, [THIN_BLOCK128] = &block_format,
};

/* Null for a pattern that cannot be packed. */
static const weight_format *format_of(thin_pattern pattern) {
  return (size_t)pattern < COUNT_OF(formats) ? formats[pattern] : NULL;
}

static thin_status check_pattern(thin_pattern pattern) {
  return format_of(pattern) ? THIN_OK : FAIL(THIN_INVALID, "%d is not a pattern", (int)pattern);
}

/* For a weight that has been packed already. */
static thin_status read_packed(const thin_context *context, const thin_packed *packed, const char *name,
                               thin_packed *own) {
  TRY(read_descriptor(context, packed, name, own));
  return format_of(own->pattern) ? THIN_OK : FAIL_UNFILLED();
}

static thin_status read_stored(const thin_stored *stored, thin_stored *own) {
  return stored ? READ_STRUCT(own, stored) : FAIL(THIN_INVALID, "stored is null");
}

thin_status thin_prune(const thin_context *context, const thin_tensor *weight, const thin_tensor *pruned,
                       const thin_prune_options *options, const thin_call *call) {
  thin_prune_options settings;
  TRY(READ_STRUCT(&settings, options));
  TRY(check_context(context));
  TRY(check_tensor(weight, "weight", 2, DTYPES_FLOAT));
  TRY(check_matrix(pruned, "pruned", weight->dtype, weight->shape[0], weight->shape[1]));
  TRY(check_writable(pruned, "pruned"));
  if (!tensors_are_the_same(weight, pruned)) TRY(check_apart(pruned, "pruned", weight, "weight"));
  if (needs_scores(&settings)) return prune_by_score(context, weight, pruned, &settings, call);
  if (!settings.pattern) settings.pattern = THIN_2_4;
  TRY(check_pattern(settings.pattern));
  return format_of(settings.pattern)->prune(context, weight, pruned, &settings, call);
}

thin_status thin_pack(const thin_context *context, const thin_tensor *weight, thin_packed *packed,
                      const thin_call *call) {
  thin_packed own;
  TRY(read_descriptor(context, packed, "packed", &own));
  TRY(check_tensor(weight, "weight", 2, DTYPES_FLOAT));
  TRY(check_pattern(own.pattern));
  TRY(format_of(own.pattern)->pack(context, weight, &own, call));
  WRITE_STRUCT(packed, &own);
  return THIN_OK;
}

thin_status thin_pack_quantized(const thin_context *context, const thin_tensor *values,
                                const thin_tensor *scale, thin_packed *packed, const thin_call *call) {
  thin_packed own;
  TRY(read_descriptor(context, packed, "packed", &own));
  TRY(check_tensor(values, "values", 2, DTYPES_8_BIT));
  const weight_format *format = format_of(own.pattern);
  if (!format || !format->pack_quantized)
    return FAIL(THIN_UNSUPPORTED, "a quantised weight must have the 2:4 pattern");
  TRY(format->pack_quantized(context, values, scale, &own, call));
  WRITE_STRUCT(packed, &own);
  return THIN_OK;
}

thin_status thin_unpack(const thin_context *context, const thin_packed *packed, const thin_tensor *weight,
                        const thin_call *call) {
  thin_packed own;
  TRY(read_packed(context, packed, "packed", &own));
  return format_of(own.pattern)->unpack(context, &own, weight, call);
}

thin_status thin_export(const thin_context *context, const thin_packed *packed, const thin_stored *stored,
                        const thin_call *call) {
  thin_packed own;
  thin_stored to;
  TRY(read_packed(context, packed, "packed", &own));
  TRY(read_stored(stored, &to));
  return format_of(own.pattern)->export_stored(context, &own, &to, call);
}

thin_status thin_import(const thin_context *context, const thin_stored *stored, thin_packed *packed,
                        const thin_call *call) {
  thin_packed own;
  thin_stored from;
  TRY(read_descriptor(context, packed, "packed", &own));
  TRY(read_stored(stored, &from));
  TRY(check_pattern(own.pattern));
  TRY(format_of(own.pattern)->import_stored(context, &from, &own, call));
  WRITE_STRUCT(packed, &own);
  return THIN_OK;
}

thin_status thin_linear(const thin_context *context, const thin_tensor *x, const thin_packed *weight,
                        const thin_tensor *y, const thin_linear_options *options, const thin_call *call) {
  thin_packed own;
  TRY(read_packed(context, weight, "weight", &own));
  return format_of(own.pattern)->linear(context, x, &own, y, options, call);
}
