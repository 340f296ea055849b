/* The grouped product under random routing. A case's tokens are the model's, and each has a row of x for
 * every expert that it chooses. The dense libraries have no such product, so only `thinmat bench` has a
 * baseline. */
#include "core/tensor.h"
#include "linear.h"
#include "product_check.h"
#include "reference/numbers.h"

enum { MOST_EXPERTS = 128 };

typedef struct {
  linear_operands operands;
  int32_t ends[MOST_EXPERTS];
  thin_tensor offsets;
  product_check check;
} grouped_case;

static thin_status multiply(void *product, int64_t copy) {
  const sparse_call *p = product;
  const grouped_case *state = p->operands;
  const linear_operands *c = &state->operands;
  const thin_packed weight = packed_copy(c, copy);
  const thin_grouped_options options = {sizeof options,
                                        .x_scale = c->format.x == X_8_BIT ? &c->x_scale : NULL};
  return thin_grouped_linear(c->run->context, options.x_scale ? &c->x_values : &c->x, &weight,
                             &state->offsets, &c->y, &options, &p->call);
}

static thin_status route(grouped_case *state, int64_t tokens, int64_t active) {
  linear_operands *c = &state->operands;
  uint64_t seed = 3;
  for (int64_t token = 0; token < tokens; token++) {
    for (int64_t expert = 0, left = active; left > 0; expert++) {
      const bool is_chosen = random_below(&seed, c->experts - expert) < left;
      state->ends[expert] += is_chosen;
      left -= is_chosen;
    }
  }
  for (int64_t expert = 0; expert < c->experts; expert++) {
    c->busy_experts += state->ends[expert] > 0;
    if (expert > 0) state->ends[expert] += state->ends[expert - 1];
  }
  state->offsets = thin_vector(NULL, THIN_I32, c->experts);
  TRY(case_allocate(c->run, sizeof state->ends, &state->offsets.data));
  return device_copy(c->run->context, state->offsets.data, state->ends, sizeof state->ends);
}

static const char *operation_of(linear_format format) {
  if (format.value_dtype == THIN_I4) return "grouped_linear_w4";
  if (!format.value_dtype) return "grouped_linear";
  return format.x == X_16_BIT ? "grouped_linear_w8" : "grouped_linear_w8a8";
}

/* The last expert with tokens is checked, since its place depends on all the others. */
static thin_status measure(grouped_case *state, const bench_case *shape, int64_t active) {
  linear_operands *c = &state->operands;
  bench_case sorted = *shape;
  sorted.tokens *= active;
  TRY(route(state, shape->tokens, active));
  TRY(make_linear_operands(c, &sorted));
  int64_t last = 0;
  while (state->ends[last] < sorted.tokens) last++;
  const int64_t begin = last ? state->ends[last - 1] : 0, count = sorted.tokens - begin;
  const thin_tensor x = rows_of(&c->x, begin, count), y = rows_of(&c->y, begin, count),
                    weight = rows_of(&c->weight, last * shape->out, shape->out);
  TRY(product_check_open(&state->check, c->run, &x, &weight));
  state->check.looseness = looseness_of(c);

  kernel_choice ours;
  TRY(choose_kernels(c->run, operation_of(c->format), (contender){multiply, state, .copies = c->copies},
                     &ours));
  for (size_t at = 0; at < ours.count; at++)
    TRY(product_check_run(&state->check, &ours.contenders[at], &y, &ours.errors[at]));
  TRY(time_contenders(c->run, ours.contenders, ours.count));
  report_kernels(c->run, &ours, least_work(c, shape));
  return THIN_OK;
}

static thin_status run_case(bench *run, const bench_case *shape, int64_t active, int64_t experts,
                            linear_format format) {
  grouped_case state = {.operands = {run, format, .experts = experts}};
  const thin_status status = measure(&state, shape, active);
  product_check_close(&state.check);
  return status;
}

#define OPERATION(active, experts, suffix, value_dtype, x)                                         \
  static thin_status run_##experts##suffix(bench *run, const bench_case *shape) {                  \
    return run_case(run, shape, active, experts, (linear_format){THIN_2_4, value_dtype, x});       \
  }                                                                                                \
  static const bench_operation of_##experts##suffix = {"grouped_" #active "_of_" #experts #suffix, \
                                                       run_##experts##suffix};

/* Both weights of Qwen3-30B-A3B's experts, and the first of Mixtral's. */
static void add_models(case_list *list, const bench_operation *qwen, const bench_operation *mixtral) {
  static const int64_t tokens[] = {1, 16, 64, 256, 1024, 8192};
  for (size_t at = 0; at < COUNT_OF(tokens); at++) {
    add_case(list, (bench_case){NULL, qwen, 1536, 2048, tokens[at], 0.5});
    add_case(list, (bench_case){NULL, qwen, 2048, 768, tokens[at], 0.5});
    add_case(list, (bench_case){NULL, mixtral, 28672, 4096, tokens[at], 0.5});
  }
}

#define SUITE(suffix, ...)               \
  OPERATION(8, 128, suffix, __VA_ARGS__) \
  OPERATION(2, 8, suffix, __VA_ARGS__)   \
  void add_experts##suffix##_suite(case_list *list) { add_models(list, &of_128##suffix, &of_8##suffix); }

SUITE(, 0, X_16_BIT)
SUITE(_fp8, THIN_F8_E4M3, X_16_BIT)
SUITE(_fp8_fp8, THIN_F8_E4M3, X_8_BIT)
SUITE(_int4, THIN_I4, X_16_BIT)
OPERATION(8, 32, , 0, X_16_BIT)

/* Qwen3's first weight, with fewer experts. */
void add_experts_cpu_suite(case_list *list) {
  for (int64_t tokens = 1; tokens <= 256; tokens *= 16)
    add_case(list, (bench_case){NULL, &of_32, 1536, 2048, tokens, 0.5});
}
