/* thin_sort_tokens and thin_combine_tokens: check, choose, launch. */
#include "routing/routing.h"

#include "core/tensor.h"
#include "core/weights.h"
#include "cpu/cpu.h"
#include "routing/format/problems.h"

DECLARE_VECTOR_KERNELS(routing_combine);

const kernel_table routing_sort_table = {"sort_tokens",
                                         (const kernel *const[]){routing_gpu_sort, routing_cpu_sort, NULL}};
const kernel_table routing_combine_table = {
    "combine_tokens", (const kernel *const[]){routing_gpu_combine, VECTOR_VARIANTS(routing_combine), NULL}};

typedef struct {
  const thin_tensor *tensor; /* null if it is absent */
  const char *name;
} operand;

/* That each of the first `outputs` operands can be written, and overlaps no other. */
static thin_status check_outputs(const operand *operands, size_t outputs, size_t count) {
  for (const operand *own = operands; own < operands + outputs; own++) {
    if (!own->tensor) continue;
    TRY(check_writable(own->tensor, own->name));
    for (const operand *other = own + 1; other < operands + count; other++) {
      if (other->tensor) TRY(check_apart(own->tensor, own->name, other->tensor, other->name));
    }
  }
  return THIN_OK;
}

thin_status thin_sort_tokens(const thin_context *context, const thin_tensor *x, const thin_tensor *x_scale,
                             const thin_tensor *expert_ids, const thin_sorted_tokens *sorted,
                             const thin_call *call) {
  thin_sorted_tokens to;
  TRY(check_context(context));
  if (!sorted) return FAIL(THIN_INVALID, "sorted is null");
  TRY(READ_STRUCT(&to, sorted));
  TRY(check_tensor(x, "x", 2, DTYPES_FLOAT | DTYPES_8_BIT));
  TRY(check_tensor(expert_ids, "expert_ids", 2, DTYPES_INDEX));
  const int64_t tokens = x->shape[0], k = expert_ids->shape[1];
  TRY(check_matrix(expert_ids, "expert_ids", expert_ids->dtype, tokens, k));
  TRY(check_matrix(&to.rows, "rows", x->dtype, tokens * k, x->shape[1]));
  TRY(check_matrix(&to.places, "places", THIN_I32, tokens, k));
  TRY(check_tensor(&to.offsets, "offsets", 1, DTYPE_BIT(THIN_I32)));
  TRY(check_expert_count(to.offsets.shape[0]));
  if (x_scale) {
    TRY(check_vector(x_scale, "x_scale", THIN_F32, tokens));
    TRY(check_vector(&to.scale, "scale", THIN_F32, tokens * k));
  }
  const operand operands[] = {{&to.rows, "rows"},
                              {&to.offsets, "offsets"},
                              {&to.places, "places"},
                              {x_scale ? &to.scale : NULL, "scale"},
                              {x, "x"},
                              {x_scale, "x_scale"},
                              {expert_ids, "expert_ids"}};
  TRY(check_outputs(operands, 4, COUNT_OF(operands)));
  const sort_problem problem = {.x = *x,
                                .x_scale = x_scale ? *x_scale : (thin_tensor){0},
                                .ids = *expert_ids,
                                .to = to,
                                .choices = (int)(tokens * k),
                                .k = (int)k,
                                .experts = (int)to.offsets.shape[0],
                                .element_bytes = dtype_bytes(x->dtype)};
  return dispatch(&routing_sort_table, context, x->dtype, &problem, call);
}

thin_status thin_combine_tokens(const thin_context *context, const thin_tensor *rows,
                                const thin_tensor *places, const thin_tensor *weights, const thin_tensor *y,
                                const thin_call *call) {
  TRY(check_context(context));
  TRY(check_tensor(rows, "rows", 2, DTYPES_FLOAT));
  TRY(check_tensor(places, "places", 2, DTYPE_BIT(THIN_I32)));
  TRY(check_tensor(weights, "weights", 2, DTYPES_FLOAT));
  TRY(check_matrix(weights, "weights", weights->dtype, places->shape[0], places->shape[1]));
  TRY(check_matrix(y, "y", rows->dtype, places->shape[0], rows->shape[1]));
  const operand operands[] = {{y, "y"}, {rows, "rows"}, {places, "places"}, {weights, "weights"}};
  TRY(check_outputs(operands, 1, COUNT_OF(operands)));
  const combine_problem problem = {*rows, *places, *weights, .y = *y};
  return dispatch(&routing_combine_table, context, y->dtype, tensor_is_empty(y) ? NULL : &problem, call);
}
