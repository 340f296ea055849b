/* thin_linear for 2:4: check, choose, launch. */
#include "core/dtype.h"
#include "core/status.h"
#include "core/tensor.h"
#include "cpu/cpu.h"
#include "two_four/two_four.h"
#include "two_four/weights.h"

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

thin_status two_four_linear_weight(const thin_context *context, const thin_tensor *x,
                                   const thin_packed *weight, const thin_tensor *y,
                                   const thin_linear_options *options, const thin_call *call) {
  thin_packed packed;
  TRY(two_four_check_packed(context, weight, &packed));
  thin_linear_options settings;
  TRY(check_linear(x, &packed, y, options, &settings));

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
