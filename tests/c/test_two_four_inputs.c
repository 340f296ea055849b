/* thin_sparse_input_linear, element by element against fp64 on inputs that the test prunes itself. */
#include <inttypes.h>

#include "draws.h"
#include "eight_bit_cases.h"
#include "linear_layers.h"
#include "planned_call.h"

typedef struct {
  linear_case shape; /* its activation is the input's */
  thin_dtype dtype;
  bool has_importance, has_gate, is_fp8, is_fast;
} input_case;

typedef struct {
  input_case kind;
  test_tensor x, gate, importance, weight, weight_scale, bias, y;
} input_layer;

static double exact_input(const input_layer *l, int64_t at) {
  const thin_activation activation = l->kind.shape.activation;
  const double x = get(&l->x, at);
  return l->kind.has_gate ? (float)exact_activation(get(&l->gate, at), activation) * x
                          : exact_activation(x, activation);
}

static bool is_approximate(thin_activation activation) {
  return activation == THIN_GELU || activation == THIN_GELU_TANH || activation == THIN_SILU;
}

/* Devices approximate an activation differently, and an input that rounds the other way may change what is
 * kept. So the tests leave out inputs that are too close to call. */
static bool rounds_surely(const input_layer *l, int64_t at) {
  if (!is_approximate(l->kind.shape.activation) || l->kind.dtype == THIN_F32) return true;
  const double exact = exact_input(l, at),
               doubt = 0x1p-20 * fabs(get(&l->x, at) * (l->kind.has_gate ? get(&l->gate, at) : 1.0));
  return rounded_to(l->kind.dtype, (float)(exact - doubt)) ==
         rounded_to(l->kind.dtype, (float)(exact + doubt));
}

/* Token 1 of every five is full of ties, and token 2 is zero. The others differ widely in size. */
static void fill_inputs(const input_layer *l) {
  for (int64_t at = 0; at < l->x.count; at++) {
    const int64_t token = at / l->kind.shape.columns;
    do {
      const float normal = random_normal(&seed) * (token % 5 == 3 ? 0.01F : 1);
      set(&l->x, at, token % 5 == 2 ? 0 : token % 5 == 1 ? roundf(normal) : normal);
      set(&l->gate, at, random_normal(&seed));
    } while (!rounds_surely(l, at));
  }
  upload(&l->x);
  upload(&l->gate);
}

static input_layer make_layer(input_case kind) {
  const linear_case shape = kind.shape;
  input_layer l = {kind,
                   .x = make_matrix(kind.dtype, shape.tokens, shape.columns, shape.x_layout),
                   .gate = make_matrix(kind.dtype, shape.tokens, shape.columns, shape.y_layout),
                   .importance = make_vector(THIN_F32, shape.columns, shape.y_layout),
                   .weight = make_matrix(kind.is_fp8 ? THIN_F8_E4M3 : kind.dtype, shape.rows, shape.columns,
                                         shape.x_layout),
                   .weight_scale = random_scales(shape.rows, 0.01F, shape.x_layout),
                   .bias = make_vector(kind.dtype, shape.rows, shape.y_layout),
                   .y = make_matrix(kind.dtype, shape.tokens, shape.rows, shape.y_layout)};
  fill_inputs(&l);
  fill_normal(&l.importance, 1);
  fill_normal(&l.bias, 1);
  for (int64_t at = 0; kind.is_fp8 && at < l.weight.count; at++)
    *byte_at(&l.weight, at) = random_byte(THIN_F8_E4M3);
  kind.is_fp8 ? upload(&l.weight) : fill_normal(&l.weight, 1);
  draw_broadcast(&l.importance, 1);
  draw_broadcast(&l.bias, 1);
  draw_broadcast(&l.weight, 2);
  return l;
}

static thin_sparse_input_options options_of(const input_layer *l) {
  return (thin_sparse_input_options){sizeof(thin_sparse_input_options),
                                     .bias = l->kind.shape.has_bias ? &l->bias.view : NULL,
                                     .importance = l->kind.has_importance ? &l->importance.view : NULL,
                                     .gate = l->kind.has_gate ? &l->gate.view : NULL,
                                     .weight_scale = l->kind.is_fp8 ? &l->weight_scale.view : NULL,
                                     .input_activation = l->kind.shape.activation,
                                     .fast_accumulation = l->kind.is_fast};
}

static thin_status call_input_layer(const input_layer *l, const thin_call *call) {
  const thin_sparse_input_options options = options_of(l);
  return thin_sparse_input_linear(context, &l->x.view, &l->weight.view, &l->y.view, &options, call);
}

/* Downloads y. False if the kernel refuses the case. */
static bool run(const input_layer *l, const char *kernel) {
  const input_case *kind = &l->kind;
  describe_case(
      "%s by %s, %" PRId64 " x %" PRId64 ", %" PRId64 " tokens, activation %d, gate %d, importance %d",
      dtype_name(kind->dtype), dtype_name(l->weight.view.dtype), kind->shape.rows, kind->shape.columns,
      kind->shape.tokens, kind->shape.activation, kind->has_gate, kind->has_importance);
  if (!was_accepted(kernel, PLAN_AND_RUN(kernel, call_input_layer, l))) return false;
  download(&l->y);
  return true;
}

/* A token as the product should see it. */
static void prune_token(const input_layer *l, int64_t token, double *inputs, float *scores) {
  const int64_t columns = l->kind.shape.columns;
  for (int64_t at = 0; at < columns; at++) {
    inputs[at] = rounded_to(l->kind.dtype, (float)exact_input(l, token * columns + at));
    scores[at] = fabsf((float)inputs[at] * (l->kind.has_importance ? get(&l->importance, at) : 1));
  }
  for (int64_t at = 0; at < columns; at++) {
    int ahead = 0;
    for (int64_t other = at / 4 * 4; other < smaller(at / 4 * 4 + 4, columns); other++)
      ahead += other < at ? scores[other] >= scores[at] : scores[other] > scores[at];
    if (ahead >= 2) inputs[at] = 0;
  }
  if (!l->kind.is_fp8) return;
  const double scale = quantize_row(inputs, columns, THIN_F8_E4M3);
  for (int64_t at = 0; at < columns; at++) inputs[at] *= scale;
}

static double *exact_weight(const input_layer *l) {
  if (!l->kind.is_fp8) return as_doubles(&l->weight);
  return dequantised(&l->weight, &l->weight_scale);
}

static void check_results(const input_layer *l, double looseness) {
  const linear_case *shape = &l->kind.shape;
  const double *weight = exact_weight(l);
  double *inputs = host_memory((size_t)shape->columns * sizeof *inputs);
  float *scores = host_memory((size_t)shape->columns * sizeof *scores);
  for (int64_t token = 0; token < shape->tokens; token++) {
    prune_token(l, token, inputs, scores);
    for (int64_t row = 0; row < shape->rows; row++) {
      double magnitude;
      const double bias = shape->has_bias ? get(&l->bias, row) : 0,
                   sum = bias +
                         exact_dot(weight + row * shape->columns, 1, inputs, 1, shape->columns, &magnitude),
                   got = get(&l->y, token * shape->rows + row);
      if (error_share(got, sum, looseness * (magnitude + fabs(bias)), THIN_IDENTITY, l->kind.dtype) <= 1)
        continue;
      FAIL_TEST("y[%" PRId64 ", %" PRId64 "] is %.9g; expected %.9g", token, row, got, sum);
    }
  }
}

static bool check_case(input_case kind, const char *kernel) {
  const input_layer l = make_layer(kind);
  const bool ran = run(&l, kernel);
  if (ran) check_results(&l, kind.is_fp8 && on_gpu() ? FP8_SUM_LOOSENESS : 1);
  free_test_memory();
  return ran;
}

PROPERTY_TEST(inputs_property, 10) {
  input_case kind = {draw_linear_case(), draw_tested_dtype(), .has_importance = one_in(2)};
  kind.has_gate = one_in(2);
  kind.is_fp8 = one_in(3) && has_products_of(THIN_F8_E4M3);
  kind.is_fast = one_in(2);
  /* fp32 leaves no margin around an approximate activation. */
  if (one_in(3) || (kind.dtype == THIN_F32 && is_approximate(kind.shape.activation)))
    kind.shape.activation = THIN_IDENTITY;
  CHECK(check_case(kind, NULL));
}

/* Tiles that are just short, and just over in both directions, so that a block with few neighbours takes
 * several. The first case has more steps than any pipeline has stages. */
static int check_seams(const char *kernel) {
  int64_t tokens, outputs;
  tile_of(kernel, &tokens, &outputs);
  if (!on_gpu()) outputs = 256;
  const input_case cases[] = {
      {{9, 1288, 17, TIGHT, TIGHT, true, THIN_SILU}, THIN_BF16, .has_gate = true, .has_importance = true},
      {{outputs - 1, 65, tokens - 1, ODD, ODD, true, THIN_IDENTITY}, .dtype = THIN_F16},
      {{2 * outputs + 8, 32, 2 * tokens + 1, TIGHT, SLICED, true, THIN_IDENTITY}, .dtype = THIN_BF16},
  };
  int accepted = 0;
  for (size_t at = 0; at < 2 * COUNT_OF(cases); at++) {
    input_case kind = cases[at / 2];
    kind.is_fp8 = at % 2;
    accepted += check_case(kind, kernel);
  }
  return accepted;
}

TEST(inputs_kernels_at_their_seams, ANYWHERE) { for_each_kernel("sparse_input_linear", check_seams); }

/* Each length has blocks of another size, and the last fills shared memory. */
SM90_TEST(inputs_are_rounded_up_to_the_longest_token, ON_GPU) {
  input_case kind = {{8, 12304, 2, .x_layout = PLAIN, .y_layout = PLAIN}, THIN_BF16, .is_fp8 = true};
  CHECK(check_case(kind, NULL));
  kind.shape.columns = 57344;
  CHECK(!on_real_gpu() || check_case(kind, NULL));
  kind.shape.columns++;
  const input_layer l = make_layer(kind);
  CHECK_REFUSED(call_input_layer(&l, NULL), THIN_UNSUPPORTED, "at most 57,344 columns");
}

/* Without promotion, these sums would lose several percent. */
SM90_TEST(inputs_keep_fp8_sums_of_one_sign, ON_GPU) {
  const input_layer l =
      make_layer((input_case){{8, 8192, 1, PLAIN, PLAIN, false, THIN_RELU}, THIN_F16, .is_fp8 = true});
  for (int64_t at = 0; at < l.weight.count; at++) *byte_at(&l.weight, at) &= 0x7F;
  upload(&l.weight);
  CHECK(run(&l, NULL));
  check_results(&l, 0.005 / summation_allowance(1));
}

TEST(inputs_keep_a_nan_in_its_own_token, ANYWHERE) {
  for (int is_fp8 = 0; is_fp8 <= has_products_of(THIN_F8_E4M3); is_fp8++) {
    enum { OUTPUTS = 8, COLUMNS = 32, TOKENS = 16 };
    const input_layer l =
        make_layer((input_case){{OUTPUTS, COLUMNS, TOKENS, .x_layout = PLAIN, .y_layout = PLAIN},
                                THIN_BF16,
                                .has_importance = true,
                                .is_fp8 = is_fp8});
    CHECK(run(&l, NULL));
    const double *before = as_doubles(&l.y);
    for (int64_t token = 0; token < 4; token++) set(&l.x, token * COLUMNS + token, NAN);
    upload(&l.x);
    CHECK(run(&l, NULL));
    for (int64_t at = 0; at < l.y.count; at++)
      CHECK(is_same(get(&l.y, at), at / OUTPUTS < 4 ? NAN : before[at]));
  }
}

TEST(inputs_refuse_bad_arguments, ANYWHERE) {
  const input_layer l =
      make_layer((input_case){{8, 16, 4, .x_layout = PLAIN, .y_layout = PLAIN}, .dtype = THIN_BF16});
  const thin_tensor *x = &l.x.view, *weight = &l.weight.view, *y = &l.y.view;
  thin_tensor fp8 = *weight, over_x = *y;
  fp8.dtype = THIN_F8_E4M3;
  over_x.data = x->data;
#define CHECK_INVALID(x, weight, y, words, ...)                                                        \
  CHECK_REFUSED(                                                                                       \
      thin_sparse_input_linear(                                                                        \
          context, x, weight, y,                                                                       \
          &(thin_sparse_input_options){.size = sizeof(thin_sparse_input_options), __VA_ARGS__}, NULL), \
      THIN_INVALID, words)
  CHECK_INVALID(x, NULL, y, "weight is null", );
  CHECK_INVALID(y, weight, y, "x is [4, 8]; expected [4, 16]", );
  CHECK_INVALID(x, weight, &l.gate.view, "y is [4, 16]; expected [4, 8]", );
  CHECK_INVALID(x, weight, &over_x, "y overlaps x", );
  CHECK_INVALID(x, weight, y, "gate is [8, 16]", .gate = weight);
  CHECK_INVALID(x, weight, y, "importance is [8]; expected [16]", .importance = &l.weight_scale.view);
  CHECK_INVALID(x, weight, y, "bias is fp32", .bias = &l.weight_scale.view);
  CHECK_INVALID(x, weight, y, "exactly when the weight is fp8", .weight_scale = &l.weight_scale.view);
  CHECK_INVALID(x, &fp8, y, "exactly when the weight is fp8", );
  CHECK_INVALID(x, weight, y, "not an activation", .input_activation = (thin_activation)6);
  CHECK_INVALID(x, weight, y, "expected 0 or 1", .fast_accumulation = 2);
  CHECK_INVALID(x, weight, y, "needs a workspace", );
  check_untouched(&l.y);
}
