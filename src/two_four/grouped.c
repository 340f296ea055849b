/* thin_grouped_linear: check, choose, launch. */
#include <inttypes.h>

#include "core/dtype.h"
#include "core/status.h"
#include "core/tensor.h"
#include "two_four/two_four.h"

extern const kernel two_four_cpu_grouped[];

/* The kernel for any GPU serves plain and grouped products alike. */
#define GROUPED_TABLE(suffix)                                                              \
  extern const kernel two_four_sm90_grouped##suffix[], two_four_sm80_linear##suffix[];     \
  const kernel_table two_four_grouped##suffix##_table = {                                  \
      "grouped_linear" #suffix,                                                            \
      (const kernel *const[]){two_four_sm90_grouped##suffix, two_four_sm80_linear##suffix, \
                              two_four_cpu_grouped, NULL}}

GROUPED_TABLE();
GROUPED_TABLE(_w8);
GROUPED_TABLE(_w8a8);
GROUPED_TABLE(_w4);

static thin_status read_stack(const thin_context *context, const thin_packed *weight, thin_packed *stack) {
  thin_packed given;
  TRY(read_descriptor(context, weight, "weight", &given));
  if (!given.experts) return FAIL(THIN_INVALID, "the weight is one matrix; expected a stack of experts");
  return two_four_check_packed(context, &given, stack);
}

static thin_status check_gating(int32_t is_gated, int64_t rows) {
  if (is_gated != 0 && is_gated != 1) return FAIL(THIN_INVALID, "is_gated is %d; expected 0 or 1", is_gated);
  if (!is_gated || rows % (2L * SLAB_ROWS) == 0) return THIN_OK;
  return FAIL(THIN_UNSUPPORTED, "an expert has %" PRId64 " rows, and gate and up each need a multiple of %d",
              rows, SLAB_ROWS);
}

static void add_parts(linear_problem *p, const thin_packed *first, const thin_tensor *bias) {
  p->part_count = p->is_gated ? 2 : 1;
  const int64_t rows = first->rows / p->part_count;
  for (int at = 0; at < p->part_count; at++) {
    p->parts[at] = two_four_part(first, at * rows, rows);
    if (!bias || rows == 0) continue;
    char *own = (char *)bias->data + at * rows * bias->strides[1] * dtype_bytes(bias->dtype);
    p->parts[at].bias = thin_vector(own, bias->dtype, rows);
    p->parts[at].bias.strides[0] = bias->strides[1];
    p->expert_bias_stride = bias->strides[0];
  }
}

thin_status thin_grouped_linear(const thin_context *context, const thin_tensor *x, const thin_packed *weight,
                                const thin_tensor *offsets, const thin_tensor *y,
                                const thin_grouped_options *options, const thin_call *call) {
  thin_packed stack;
  thin_grouped_options given;
  TRY(read_stack(context, weight, &stack));
  TRY(READ_STRUCT(&given, options));
  const thin_packed first = two_four_first_expert(&stack);
  TRY(check_gating(given.is_gated, first.rows));
  thin_linear_options settings = {sizeof settings, .activation = given.activation, .x_scale = given.x_scale},
                      checked;
  TRY(check_linear_call(x, &first, y, first.rows >> given.is_gated, &settings, &checked));
  TRY(check_outside_weight(y, "y", &stack));
  TRY(check_vector(offsets, "offsets", THIN_I32, stack.experts));
  TRY(check_apart(y, "y", offsets, "offsets"));
  if (given.bias) {
    TRY(check_matrix(given.bias, "bias", stack.dtype, stack.experts, first.rows));
    TRY(check_apart(y, "y", given.bias, "bias"));
  }

  linear_problem problem = {.is_gated = given.is_gated,
                            .rows = first.rows,
                            .leans = stack.form & FORM_LEANS,
                            .experts = stack.experts,
                            .expert_bytes = (int64_t)first.bytes,
                            .offsets = *offsets};
  add_parts(&problem, &first, given.bias);
  two_four_describe_product(&problem, x, &first, y, &checked);
  return two_four_multiply(context, &problem, call);
}
