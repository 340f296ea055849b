/* thin_sparse_input_linear: check, choose, launch. */
#include "two_four/inputs.h"

#include "core/dtype.h"
#include "core/status.h"
#include "core/tensor.h"
#include "cpu/cpu.h"

DECLARE_VECTOR_KERNELS(two_four_inputs);
extern const kernel two_four_gpu_inputs[];

static const kernel *const files[] = {two_four_gpu_inputs, VECTOR_VARIANTS(two_four_inputs), NULL};

const kernel_table two_four_inputs_table = {"sparse_input_linear", files};

linear_problem swapped_product(const thin_context *context, const input_problem *p) {
  const packed_form slabs = rounds_inputs(p) ? FORM_W8A8_SLABS : FORM_SLABS;
  return (linear_problem){.x = p->weight,
                          .parts = {{.rows = p->x.shape[0]}},
                          .part_count = 1,
                          .dtype = p->x.dtype,
                          .tokens = p->weight.shape[0],
                          .rows = p->x.shape[0],
                          .columns = p->x.shape[1],
                          .form = context->cuda ? slabs : FORM_PANELS,
                          .value_dtype = p->weight.dtype,
                          .quantizes_x = rounds_inputs(p),
                          .leans = rounds_inputs(p) && !p->accumulates_fast,
                          .x_scale = p->weight_scale};
}

static int64_t value_bytes(const linear_problem *product) {
  return units_bytes(product->form, product->rows, product->columns, dtype_bytes(product->value_dtype));
}

size_t packed_inputs_bytes(const linear_problem *product) {
  const int64_t scale_bytes = product->quantizes_x ? product->rows * (int64_t)sizeof(float) : 0;
  return (size_t)round_up(value_bytes(product) + scale_bytes, WORKSPACE_ALIGNMENT);
}

void place_packed_inputs(linear_problem *product, const char *memory) {
  product->parts[0].weight = memory;
  if (product->quantizes_x) product->parts[0].scale = (const float *)(memory + value_bytes(product));
}

/* Copies an optional vector into the problem, once it has passed. */
static thin_status read_vector(const thin_tensor *given, const char *name, thin_dtype dtype, int64_t length,
                               const thin_tensor *y, thin_tensor *own) {
  if (!given) return THIN_OK;
  TRY(check_vector(given, name, dtype, length));
  *own = *given;
  return check_apart(y, "y", given, name);
}

static thin_status check_matrices(const thin_tensor *x, const thin_tensor *weight, const thin_tensor *y,
                                  const thin_tensor *gate) {
  TRY(check_tensor(x, "x", 2, DTYPES_FLOAT));
  TRY(check_tensor(weight, "weight", 2, DTYPE_BIT(x->dtype) | DTYPE_BIT(THIN_F8_E4M3)));
  TRY(check_matrix(x, "x", x->dtype, x->shape[0], weight->shape[1]));
  TRY(check_matrix(y, "y", x->dtype, x->shape[0], weight->shape[0]));
  TRY(check_writable(y, "y"));
  TRY(check_apart(y, "y", x, "x"));
  TRY(check_apart(y, "y", weight, "weight"));
  if (!gate) return THIN_OK;
  TRY(check_matrix(gate, "gate", x->dtype, x->shape[0], x->shape[1]));
  return check_apart(y, "y", gate, "gate");
}

thin_status thin_sparse_input_linear(const thin_context *context, const thin_tensor *x,
                                     const thin_tensor *weight, const thin_tensor *y,
                                     const thin_sparse_input_options *options, const thin_call *call) {
  thin_sparse_input_options settings;
  TRY(READ_STRUCT(&settings, options));
  TRY(check_context(context));
  TRY(check_activation(settings.input_activation));
  if (settings.fast_accumulation != 0 && settings.fast_accumulation != 1)
    return FAIL(THIN_INVALID, "fast_accumulation is %d; expected 0 or 1", settings.fast_accumulation);
  TRY(check_matrices(x, weight, y, settings.gate));
  if (context->cuda && x->dtype == THIN_F32)
    return FAIL(THIN_UNSUPPORTED, "x is fp32, and a GPU's 2:4 kernels take fp16 or bf16");

  input_problem p = {*x, *weight, *y, .activation = settings.input_activation,
                     .accumulates_fast = settings.fast_accumulation};
  if (rounds_inputs(&p) != (settings.weight_scale != NULL)) {
    return FAIL(THIN_INVALID, "weight_scale is given exactly when the weight is fp8, and the weight is %s",
                dtype_name(weight->dtype));
  }
  if (settings.gate) p.gate = *settings.gate;
  TRY(read_vector(settings.bias, "bias", x->dtype, weight->shape[0], y, &p.bias));
  TRY(read_vector(settings.importance, "importance", THIN_F32, weight->shape[1], y, &p.importance));
  TRY(read_vector(settings.weight_scale, "weight_scale", THIN_F32, weight->shape[0], y, &p.weight_scale));
  return dispatch(&two_four_inputs_table, context, weight->dtype, tensor_is_empty(y) ? NULL : &p, call);
}
