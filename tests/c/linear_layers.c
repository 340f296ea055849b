#include "linear_layers.h"

#include <inttypes.h>
#include <stdlib.h>

#include "draws.h"
#include "eight_bit_cases.h"
#include "int4_cases.h"
#include "planned_call.h"
#include "reference/device_memory.h"
#include "weights.h"

linear_case draw_linear_case(void) {
  linear_case shape = {.has_bias = one_in(2), .activation = draw_activation()};
  do {
    shape.rows = draw_size(0, 300);
    shape.columns = draw_size(0, 1100);
    shape.tokens = draw_size(0, one_in(2) ? 20 : 270);
  } while (shape.rows * shape.columns * (shape.tokens + 32) > 1 << 21);
  return shape;
}

layer layer_of(linear_case shape, const test_tensor *weight, thin_pattern pattern) {
  const thin_dtype dtype = weight->view.dtype;
  layer made = {.shape = shape,
                .weight = *weight,
                .x = make_matrix(dtype, shape.tokens, shape.columns, shape.x_layout),
                .bias = make_vector(dtype, shape.rows, pattern == THIN_2_4 ? shape.y_layout : ODD),
                .y = make_matrix(dtype, shape.tokens, shape.rows, shape.y_layout)};
  fill_normal(&made.x, 1);
  fill_normal(&made.bias, 1);
  draw_broadcast(&made.x, 2);
  draw_broadcast(&made.bias, 1);
  made.packed = pack(weight, pattern);
  return made;
}

/* Results are near 1, where activations curve, but for the small rows and tokens. Token 2 of every five is
 * zero. */
layer eight_bit_layer(linear_case shape, thin_dtype value_dtype, thin_dtype dtype, x_mode mode) {
  layer made = {
      .shape = shape,
      .mode = mode,
      .weight = random_values(value_dtype, shape.rows, shape.columns, PLAIN),
      .scale = random_scales(shape.rows, 0.01F / sqrtf((float)shape.columns + 1), PLAIN),
      .x = make_matrix(mode == READY_X ? value_dtype : dtype, shape.tokens, shape.columns, shape.x_layout),
      .x_scale = random_scales(shape.tokens, 0.01F, shape.x_layout),
      .bias = make_vector(dtype, shape.rows, shape.y_layout),
      .y = make_matrix(dtype, shape.tokens, shape.rows, shape.y_layout)};
  for (int64_t at = 0; at < made.x.count; at++) {
    int64_t token = at / shape.columns;
    if (mode == READY_X) {
      *byte_at(&made.x, at) = token % 5 == 2 ? 0 : random_byte(value_dtype);
    } else {
      set(&made.x, at, token % 5 == 2 ? 0 : random_normal(&seed) * 100 * get(&made.x_scale, token));
    }
  }
  upload(&made.x);
  draw_broadcast(&made.x, 1);
  fill_normal(&made.bias, 1);
  made.packed = pack_quantized(&made.weight, &made.scale, dtype, mode != WIDE_X);
  return made;
}

layer int4_layer(linear_case shape, thin_dtype dtype, int64_t group_size) {
  layer made = {.shape = shape,
                .weight = random_int4_values(shape.rows, shape.columns, PLAIN),
                .scale = random_int4_scales(dtype, shape.rows, shape.columns, group_size, PLAIN),
                .x = make_matrix(dtype, shape.tokens, shape.columns, shape.x_layout),
                .bias = make_vector(dtype, shape.rows, shape.y_layout),
                .y = make_matrix(dtype, shape.tokens, shape.rows, shape.y_layout)};
  fill_normal(&made.x, 1);
  fill_normal(&made.bias, 1);
  draw_broadcast(&made.x, 2);
  made.packed = pack_int4(&made.weight, &made.scale, group_size);
  return made;
}

layer_kind draw_layer_kind(void) {
  layer_kind kind = {one_in(3) ? 0 : value_dtypes[one_in(2)], draw_tested_dtype(), .mode = WIDE_X};
  if (kind.value_dtype && has_products_of(kind.value_dtype))
    kind.mode = (x_mode)draw_between(WIDE_X, READY_X);
  return one_in(4) ? (layer_kind){THIN_I4, kind.dtype, WIDE_X, group_sizes[draw_between(0, 3)]} : kind;
}

layer layer_of_kind(linear_case shape, layer_kind kind) {
  if (kind.group_size) return int4_layer(shape, kind.dtype, kind.group_size);
  if (kind.value_dtype) return eight_bit_layer(shape, kind.value_dtype, kind.dtype, kind.mode);
  const test_tensor weight = random_two_four(kind.dtype, shape.rows, shape.columns, PLAIN);
  return layer_of(shape, &weight, THIN_2_4);
}

thin_status call_layer(const layer *l, const thin_call *call) {
  thin_linear_options options = {sizeof options, l->shape.has_bias ? &l->bias.view : NULL,
                                 l->shape.activation,
                                 .x_scale = l->mode == READY_X ? &l->x_scale.view : NULL};
  return thin_linear(context, &l->x.view, &l->packed, &l->y.view, &options, call);
}

bool run_layer(const layer *l, const char *kernel) {
  describe_case("pattern %d, %s to %s in mode %d, %" PRId64 " x %" PRId64 ", %" PRId64
                " tokens, layouts %d and %d",
                l->packed.pattern, dtype_name(l->weight.view.dtype), dtype_name(l->packed.dtype), l->mode,
                l->shape.rows, l->shape.columns, l->shape.tokens, l->shape.x_layout, l->shape.y_layout);
  CHECK_OK(device_fill(context, l->y.device, 0xFF, l->y.bytes));
  if (!was_accepted(kernel, PLAN_AND_RUN(kernel, call_layer, l))) return false;
  download(&l->y);
  return true;
}

double *dequantised(const test_tensor *values, const test_tensor *scale) {
  double *numbers = host_memory((size_t)values->count * sizeof *numbers);
  for (int64_t row = 0, at = 0; row < scale->count; row++) {
    double factor = get(scale, row);
    for (int64_t end = at + values->view.shape[1]; at < end; at++)
      numbers[at] = factor * value_of(*byte_at(values, at), values->view.dtype);
  }
  return numbers;
}

/* A GPU rounds an int4 value times its scale. */
static double *exact_weight(const layer *l) {
  if (!l->packed.group_size)
    return l->packed.value_dtype ? dequantised(&l->weight, &l->scale) : as_doubles(&l->weight);
  double *numbers = host_memory((size_t)l->weight.count * sizeof *numbers);
  for (int64_t at = 0; at < l->weight.count; at++) {
    numbers[at] = int4_element(&l->weight, &l->scale, l->packed.group_size, at);
    if (on_gpu()) numbers[at] = rounded_to(l->packed.dtype, (float)numbers[at]);
  }
  return numbers;
}

typedef struct {
  double *weight, *x, *bias;
} exact_operands;

static exact_operands as_multiplied(const layer *l) {
  exact_operands made = {exact_weight(l),
                         l->mode == READY_X ? dequantised(&l->x, &l->x_scale) : as_doubles(&l->x),
                         as_doubles(&l->bias)};
  for (int64_t token = 0; l->mode == ROUNDED_X && token < l->shape.tokens; token++) {
    double *row = made.x + token * l->shape.columns,
           scale = quantize_row(row, l->shape.columns, l->packed.value_dtype);
    for (int64_t at = 0; at < l->shape.columns; at++) row[at] *= scale;
  }
  return made;
}

/* Of element `at` of y, before the activation. */
static double exact_sum(const layer *l, const exact_operands *exact, int64_t at, double *magnitude) {
  const int64_t row = at % l->shape.rows, token = at / l->shape.rows, columns = l->shape.columns;
  const double bias = l->shape.has_bias ? exact->bias[row] : 0;
  const double sum =
      exact_dot(exact->weight + row * columns, 1, exact->x + token * columns, 1, columns, magnitude);
  *magnitude += fabs(bias);
  return sum + bias;
}

exact_result *exact_results(const layer *l) {
  const exact_operands exact = as_multiplied(l);
  const bool is_loose = l->mode != WIDE_X && l->packed.value_dtype == THIN_F8_E4M3 && on_gpu();
  exact_result *results = host_memory((size_t)l->y.count * sizeof *results);
  for (int64_t at = 0; at < l->y.count; at++) {
    results[at].sum = exact_sum(l, &exact, at, &results[at].magnitude);
    if (is_loose) results[at].magnitude *= FP8_SUM_LOOSENESS;
  }
  return results;
}

void check_result(const layer *l) {
  const exact_result *exact = exact_results(l);
  for (int64_t at = 0; at < l->y.count; at++) {
    const double sum = exact[at].sum, got = get(&l->y, at);
    double share = error_share(got, sum, exact[at].magnitude, l->shape.activation, l->packed.dtype);
    if (share <= 1) continue;
    FAIL_TEST("y[%" PRId64 ", %" PRId64 "] is %.9g; expected %.9g, %.3g bounds away", at / l->shape.rows,
              at % l->shape.rows, got, exact_activation(sum, l->shape.activation), share);
  }
}

bool check_layer(layer l, const char *kernel) {
  bool ran = run_layer(&l, kernel);
  if (ran) check_result(&l);
  free_test_memory();
  return ran;
}

void check_chain(layer *chain, size_t links) {
  const thin_call call = call_with_workspace(1 << 20);
  for (size_t link = 1; link < links; link++) chain[link].x = chain[link - 1].y;
  for (size_t link = 0; link < links; link++) CHECK_OK(call_layer(&chain[link], &call));
  for (size_t link = 0; link < links; link++) {
    download(&chain[link].y);
    check_result(&chain[link]);
  }
}

void check_kernels_agree(const layer *l, const char *operation, const char *word) {
  const exact_operands exact = as_multiplied(l);
  CHECK(run_layer(l, NULL));
  for (int64_t at = 0; at < l->y.count; at += 1 + random_below(&seed, l->packed.value_dtype ? 128 : 64)) {
    double magnitude;
    CHECK(get(&l->y, at) == rounded_to(l->packed.dtype, (float)exact_sum(l, &exact, at, &magnitude)));
  }
  char *other = host_memory(l->y.bytes);
  const char *kernel, *serves;
  for (size_t at = 0; (kernel = thin_kernel_name(context, at, &serves)); at++) {
    if (strcmp(serves, operation) != 0 || !strstr(kernel, word)) continue;
    if (l->packed.value_dtype == THIN_I8 && l->mode != WIDE_X && is_for_fp8_alone(kernel)) continue;
    describe_case("%s, %s in mode %d", kernel, dtype_name(l->weight.view.dtype), l->mode);
    CHECK_OK(device_fill(context, l->y.device, 0xFF, l->y.bytes));
    for (int repeat = 0; repeat < 3; repeat++)
      CHECK_OK(call_layer(l, &(thin_call){.size = sizeof(thin_call), .kernel = kernel}));
    CHECK_OK(device_copy(context, other, l->y.device, l->y.bytes));
    CHECK(memcmp(other, l->y.host, l->y.bytes) == 0);
  }
}

void tile_of(const char *kernel, int64_t *rows, int64_t *tokens) {
  *rows = 64;
  *tokens = strstr(kernel, "gemm") ? 64 : 16;
  for (const char *at = kernel; (at = strchr(at, '_')); at++) {
    char *end;
    int64_t number = strtol(at + 1, &end, 10);
    if (number == 0 || *end != 'x') continue;
    *rows = number;
    *tokens = strtol(end + 1, NULL, 10);
  }
}

int64_t splits_of(const char *kernel) {
  const char *word = strstr(kernel, "split");
  return word ? strtol(word + strlen("split"), NULL, 10) : 1;
}
