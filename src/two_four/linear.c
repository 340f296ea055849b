/* thin_linear for 2:4, and its joined and gated forms: check, choose, launch. */
#include <inttypes.h>

#include "core/dtype.h"
#include "core/status.h"
#include "core/tensor.h"
#include "cpu/cpu.h"
#include "two_four/two_four.h"

DECLARE_VECTOR_KERNELS(two_four_gemv);
DECLARE_VECTOR_KERNELS(two_four_gemm);

/* Each form of slab has GPU kernels of its own. The CPU's serve all the tables. */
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
LINEAR_TABLE(_w4);

static void add_part(linear_problem *p, const thin_packed *weight, const thin_tensor *bias) {
  if (weight->rows == 0) return;
  linear_part *part = &p->parts[p->part_count++];
  *part = two_four_part(weight, 0, weight->rows);
  if (bias) part->bias = *bias;
  p->rows += weight->rows;
  p->leans |= (weight->form & FORM_LEANS) != 0;
}

void two_four_describe_product(linear_problem *p, const thin_tensor *x, const thin_packed *weight,
                               const thin_tensor *y, const thin_linear_options *settings) {
  p->x = *x;
  p->y = *y;
  p->activation = settings->activation;
  p->dtype = weight->dtype;
  p->tokens = x->shape[0];
  p->columns = weight->columns;
  p->form = two_four_form(weight);
  p->value_dtype = two_four_value_dtype(weight);
  p->quantizes_x = weight->quantizes_x;
  p->group_size = weight->group_size;
  if (settings->x_scale) p->x_scale = *settings->x_scale;
}

const kernel_table *two_four_table_for(const linear_problem *p) {
  if (p->quantizes_x) return p->experts ? &two_four_grouped_w8a8_table : &two_four_linear_w8a8_table;
  if (p->group_size) return p->experts ? &two_four_grouped_w4_table : &two_four_linear_w4_table;
  if (p->value_dtype != p->dtype) return p->experts ? &two_four_grouped_w8_table : &two_four_linear_w8_table;
  return p->experts ? &two_four_grouped_table : &two_four_linear_table;
}

thin_status two_four_multiply(const thin_context *context, const linear_problem *p, const thin_call *call) {
  return dispatch(two_four_table_for(p), context, p->quantizes_x ? p->value_dtype : p->dtype,
                  tensor_is_empty(&p->y) ? NULL : p, call);
}

thin_status two_four_linear(const thin_context *context, const thin_tensor *x, const thin_packed *weight,
                            const thin_tensor *y, const thin_linear_options *options, const thin_call *call) {
  thin_packed packed;
  TRY(two_four_check_packed(context, weight, &packed));
  thin_linear_options settings;
  TRY(check_linear(x, &packed, y, options, &settings));
  linear_problem problem = {0};
  add_part(&problem, &packed, settings.bias);
  two_four_describe_product(&problem, x, &packed, y, &settings);
  return two_four_multiply(context, &problem, call);
}

/* Checks the weight of part `at`, and that it is of a kind with the first. */
static thin_status read_part(const thin_context *context, const thin_linear_part *parts, size_t at,
                             thin_packed *weights) {
  thin_packed given;
  TRY(read_descriptor(context, parts[at].weight, "a part's weight", &given));
  if (given.pattern != THIN_2_4) return FAIL(THIN_UNSUPPORTED, "weight %zu is not 2:4", at);
  TRY(two_four_check_packed(context, &given, &weights[at]));
  const thin_packed *first = &weights[0], *own = &weights[at];
  if (own->columns != first->columns) {
    return FAIL(THIN_INVALID, "weight %zu has %" PRId64 " columns, and the first has %" PRId64, at,
                own->columns, first->columns);
  }
  if (own->dtype == first->dtype && own->value_dtype == first->value_dtype &&
      own->quantizes_x == first->quantizes_x && own->group_size == first->group_size) {
    return THIN_OK;
  }
  return FAIL(THIN_INVALID,
              "weight %zu differs from the first in dtype, value_dtype, quantizes_x or group_size", at);
}

static thin_status multiply_parts(const thin_context *context, const thin_tensor *x,
                                  const thin_linear_part *parts, size_t count, bool is_gated,
                                  const thin_tensor *y, const thin_linear_options *options,
                                  const thin_call *call) {
  thin_packed weights[THIN_MAX_PARTS];
  int64_t rows = 0;
  for (size_t at = 0; at < count; at++) {
    TRY(read_part(context, parts, at, weights));
    if (is_gated && weights[at].rows != weights[0].rows) {
      return FAIL(THIN_INVALID, "gate has %" PRId64 " rows, and up has %" PRId64, weights[0].rows,
                  weights[at].rows);
    }
    if (!is_gated && rows % SLAB_ROWS != 0) {
      return FAIL(THIN_UNSUPPORTED, "weight %zu has %" PRId64 " rows; only the last may be no multiple of %d",
                  at - 1, weights[at - 1].rows, SLAB_ROWS);
    }
    rows += weights[at].rows;
  }
  if (rows > THIN_MAX_SIZE) return FAIL(THIN_UNSUPPORTED, "the weights have more than 2^30 rows in all");
  thin_linear_options settings;
  TRY(check_linear_call(x, weights, y, is_gated ? rows / 2 : rows, options, &settings));
  if (settings.bias) return FAIL(THIN_INVALID, "each part has its own bias, so the options take none");
  linear_problem problem = {.is_gated = is_gated};
  for (size_t at = 0; at < count; at++) {
    TRY(check_linear_part(&weights[at], parts[at].bias, y));
    add_part(&problem, &weights[at], parts[at].bias);
  }
  two_four_describe_product(&problem, x, weights, y, &settings);
  return two_four_multiply(context, &problem, call);
}

thin_status thin_joined_linear(const thin_context *context, const thin_tensor *x,
                               const thin_linear_part *parts, size_t count, const thin_tensor *y,
                               const thin_linear_options *options, const thin_call *call) {
  if (!parts) return FAIL(THIN_INVALID, "parts is null");
  if (count < 1 || count > THIN_MAX_PARTS)
    return FAIL(THIN_INVALID, "there are %zu parts; expected 1 to %d", count, THIN_MAX_PARTS);
  return multiply_parts(context, x, parts, count, false, y, options, call);
}

thin_status thin_gated_linear(const thin_context *context, const thin_tensor *x, const thin_linear_part *gate,
                              const thin_linear_part *up, const thin_tensor *y,
                              const thin_linear_options *options, const thin_call *call) {
  if (!gate || !up) return FAIL(THIN_INVALID, "%s is null", gate ? "up" : "gate");
  return multiply_parts(context, x, (const thin_linear_part[]){*gate, *up}, 2, true, y, options, call);
}
