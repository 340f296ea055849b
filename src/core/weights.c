#include "core/weights.h"

#include "core/dtype.h"
#include "core/status.h"
#include "core/tensor.h"

thin_status check_outside_weight(const thin_tensor *tensor, const char *name, const thin_packed *weight) {
  thin_tensor bytes = thin_vector(weight->data, THIN_U8, (int64_t)weight->bytes);
  return check_apart(tensor, name, &bytes, "the packed weight");
}

thin_status check_linear(const thin_tensor *x, const thin_packed *weight, const thin_tensor *y,
                         const thin_linear_options *options, thin_linear_options *settings) {
  TRY_READ_RESERVING(settings, options);
  TRY(check_activation(settings->activation));
  unsigned rounded = weight->pattern == THIN_2_4 && weight->quantizes_x ? DTYPE_BIT(weight->value_dtype) : 0;
  TRY(check_tensor(x, "x", 2, DTYPE_BIT(weight->dtype) | rounded));
  TRY(check_matrix(x, "x", x->dtype, x->shape[0], weight->columns));
  TRY(check_matrix(y, "y", weight->dtype, x->shape[0], weight->rows));
  TRY(check_writable(y, "y"));
  TRY(check_apart(y, "y", x, "x"));
  TRY(check_outside_weight(y, "y", weight));
  if (x->dtype != weight->dtype) {
    TRY(check_vector(settings->x_scale, "x_scale", THIN_F32, x->shape[0]));
    TRY(check_apart(y, "y", settings->x_scale, "x_scale"));
  } else if (settings->x_scale) {
    return FAIL(THIN_INVALID, "x_scale goes with an 8-bit x, and x is %s", dtype_name(x->dtype));
  }
  if (!settings->bias) return THIN_OK;
  TRY(check_vector(settings->bias, "bias", weight->dtype, weight->rows));
  return check_apart(y, "y", settings->bias, "bias");
}
