#include "core/weights.h"

#include <inttypes.h>

#include "core/dtype.h"
#include "core/status.h"
#include "core/tensor.h"

enum { PACKED_ALIGNMENT = 16 };

thin_status check_expert_count(int64_t experts) {
  if (experts >= 1 && experts <= MAX_EXPERTS) return THIN_OK;
  return FAIL(experts < 1 ? THIN_INVALID : THIN_UNSUPPORTED,
              "there are %" PRId64 " experts; expected 1 to %d", experts, MAX_EXPERTS);
}

thin_status read_descriptor(const thin_context *context, const thin_packed *packed, const char *name,
                            thin_packed *own) {
  TRY(check_context(context));
  if (!packed) return FAIL(THIN_INVALID, "%s is null", name);
  TRY(read_sized_struct(own, sizeof *own, packed, name));
  if (!own->experts) return THIN_OK;
  if (own->pattern != THIN_2_4) return FAIL(THIN_UNSUPPORTED, "a stack of experts must have the 2:4 pattern");
  return check_expert_count(own->experts);
}

thin_status check_sparsity(double sparsity) {
  if (sparsity >= 0 && sparsity <= 1) return THIN_OK;
  return FAIL(THIN_INVALID, "sparsity is %g; expected 0 to 1", sparsity);
}

thin_status check_form(const thin_packed *packed, int64_t form) {
  if (packed->form == form) return THIN_OK;
  return FAIL(THIN_INVALID, "the weight was packed for another kind of device, or by another release");
}

thin_status check_storage(const thin_packed *packed, size_t needed) {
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

thin_status check_unquantized(const thin_packed *packed, const thin_stored *stored) {
  if (packed->quantizes_x) return FAIL(THIN_INVALID, "quantizes_x needs an 8-bit weight");
  if (packed->group_size) return FAIL(THIN_INVALID, "group_size needs an int4 2:4 weight");
  if (!stored || !stored->scale.data) return THIN_OK;
  return FAIL(THIN_INVALID, "a scale goes with 8-bit values, and these are %s",
              dtype_name(stored->values.dtype));
}

thin_status check_outside_weight(const thin_tensor *tensor, const char *name, const thin_packed *weight) {
  thin_tensor bytes = thin_vector(weight->data, THIN_U8, (int64_t)weight->bytes);
  return check_apart(tensor, name, &bytes, "the packed weight");
}

thin_status check_destination(const thin_tensor *output, const char *name, const thin_packed *source) {
  TRY(check_writable(output, name));
  return check_outside_weight(output, name, source);
}

thin_status check_linear(const thin_tensor *x, const thin_packed *weight, const thin_tensor *y,
                         const thin_linear_options *options, thin_linear_options *settings) {
  TRY(check_linear_call(x, weight, y, weight->rows, options, settings));
  return check_linear_part(weight, settings->bias, y);
}

thin_status check_linear_call(const thin_tensor *x, const thin_packed *weight, const thin_tensor *y,
                              int64_t outputs, const thin_linear_options *options,
                              thin_linear_options *settings) {
  TRY_READ_RESERVING(settings, options);
  TRY(check_activation(settings->activation));
  unsigned rounded = weight->quantizes_x ? DTYPE_BIT(weight->value_dtype) : 0;
  TRY(check_tensor(x, "x", 2, DTYPE_BIT(weight->dtype) | rounded));
  TRY(check_matrix(x, "x", x->dtype, x->shape[0], weight->columns));
  TRY(check_matrix(y, "y", weight->dtype, x->shape[0], outputs));
  TRY(check_writable(y, "y"));
  TRY(check_apart(y, "y", x, "x"));
  if (x->dtype != weight->dtype) {
    TRY(check_vector(settings->x_scale, "x_scale", THIN_F32, x->shape[0]));
    return check_apart(y, "y", settings->x_scale, "x_scale");
  }
  if (!settings->x_scale) return THIN_OK;
  return FAIL(THIN_INVALID, "x_scale goes with an 8-bit x, and x is %s", dtype_name(x->dtype));
}

thin_status check_linear_part(const thin_packed *weight, const thin_tensor *bias, const thin_tensor *y) {
  if (weight->experts)
    return FAIL(THIN_INVALID, "the weight is a stack of experts, which needs grouped_linear");
  TRY(check_outside_weight(y, "y", weight));
  if (!bias) return THIN_OK;
  TRY(check_vector(bias, "bias", weight->dtype, weight->rows));
  return check_apart(y, "y", bias, "bias");
}
