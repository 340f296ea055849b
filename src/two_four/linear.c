/* thin_linear: check, choose, launch. */
#include "core/dtype.h"
#include "core/status.h"
#include "core/tensor.h"
#include "cpu/cpu.h"
#include "two_four/two_four.h"

DECLARE_VECTOR_KERNELS(two_four_gemv);
DECLARE_VECTOR_KERNELS(two_four_gemm);
extern const kernel two_four_reference[], two_four_decode[], two_four_sm80_linear[], two_four_sm90_linear[];

static const kernel *const files[] = {
    two_four_sm90_linear,
    two_four_decode,
    two_four_sm80_linear,
    VECTOR_VARIANTS(two_four_gemv),
    VECTOR_VARIANTS(two_four_gemm),
    two_four_reference,
    NULL,
};

const kernel_table two_four_linear = {"linear", files};

static thin_status check_operands(const thin_tensor *x, const thin_packed *weight, const thin_tensor *y,
                                  const thin_tensor *bias) {
  TRY(check_tensor(x, "x", 2, DTYPE_BIT(weight->dtype)));
  TRY(check_matrix(x, "x", weight->dtype, x->shape[0], weight->columns));
  TRY(check_matrix(y, "y", weight->dtype, x->shape[0], weight->rows));
  TRY(check_writable(y, "y"));
  TRY(check_apart(y, "y", x, "x"));
  TRY(two_four_check_apart(y, "y", weight));
  if (!bias) return THIN_OK;
  TRY(check_vector(bias, "bias", weight->dtype, weight->rows));
  return check_apart(y, "y", bias, "bias");
}

thin_status thin_linear(const thin_context *context, const thin_tensor *x, const thin_packed *weight,
                        const thin_tensor *y, const thin_linear_options *options, const thin_call *call) {
  thin_packed packed;
  TRY(two_four_check_packed(context, weight, &packed));
  thin_linear_options settings;
  TRY(READ_STRUCT(&settings, options));
  TRY(check_activation(settings.activation));
  TRY(check_operands(x, &packed, y, settings.bias));

  linear_problem problem = {.x = *x,
                            .y = *y,
                            .activation = settings.activation,
                            .dtype = packed.dtype,
                            .weight = packed.data,
                            .tokens = x->shape[0],
                            .rows = packed.rows,
                            .columns = packed.columns};
  if (settings.bias) problem.bias = *settings.bias;
  return dispatch(&two_four_linear, context, packed.dtype, tensor_is_empty(y) ? NULL : &problem, call);
}
