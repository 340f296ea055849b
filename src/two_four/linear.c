/* thin_linear for 2:4: check, choose, launch. */
#include "core/dtype.h"
#include "core/status.h"
#include "core/tensor.h"
#include "cpu/cpu.h"
#include "two_four/two_four.h"

DECLARE_VECTOR_KERNELS(two_four_gemv);
DECLARE_VECTOR_KERNELS(two_four_gemm);

/* Each form of slab has GPU kernels of its own. The CPU's serve all three tables. */
#define LINEAR_TABLE(suffix)                                                                \
  extern const kernel two_four_sm90_linear##suffix[], two_four_decode##suffix[],            \
      two_four_sm80_linear##suffix[];                                                       \
  const kernel_table two_four_linear##suffix##_table = {                                    \
      "linear" #suffix,                                                                     \
      (const kernel *const[]){two_four_sm90_linear##suffix, two_four_decode##suffix,        \
                              two_four_sm80_linear##suffix, VECTOR_VARIANTS(two_four_gemv), \
                              VECTOR_VARIANTS(two_four_gemm), NULL}}

LINEAR_TABLE();
LINEAR_TABLE(_w8);
LINEAR_TABLE(_w8a8);

thin_status two_four_linear(const thin_context *context, const thin_tensor *x, const thin_packed *weight,
                            const thin_tensor *y, const thin_linear_options *options, const thin_call *call) {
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
                            .columns = packed.columns,
                            .form = two_four_form(&packed),
                            .leans = packed.form & FORM_LEANS,
                            .value_dtype = two_four_value_dtype(&packed),
                            .scale = two_four_scales(&packed),
                            .quantizes_x = packed.quantizes_x};
  if (settings.bias) problem.bias = *settings.bias;
  if (settings.x_scale) problem.x_scale = *settings.x_scale;
  const linear_problem *work = tensor_is_empty(y) ? NULL : &problem;
  if (packed.quantizes_x)
    return dispatch(&two_four_linear_w8a8_table, context, packed.value_dtype, work, call);
  return dispatch(packed.value_dtype ? &two_four_linear_w8_table : &two_four_linear_table, context,
                  packed.dtype, work, call);
}
