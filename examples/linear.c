/* One 2:4 layer from C, on the CPU: prune, pack, multiply, and compare with the dense product.
 *
 *   cc examples/linear.c -Iinclude -Lbuild/c -Wl,-rpath,$PWD/build/c -lthinmat -lm -o linear && ./linear
 *
 * For a GPU, set `.device = THIN_CUDA`, use THIN_F16 or THIN_BF16, and take every buffer from cudaMalloc. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <thinmat.h>

enum { OUT = 300, IN = 500, TOKENS = 7 };

static float weight[OUT][IN], bias[OUT], x[TOKENS][IN], y[TOKENS][OUT];

static void check(thin_status status) {
  if (status == THIN_OK) return;
  fprintf(stderr, "thinmat: %s\n", thin_last_error());
  exit(1);
}

static void fill(float *values, int count) {
  for (int at = 0; at < count; at++) values[at] = (float)rand() / (float)RAND_MAX - 0.5F;
}

static double largest_error(void) {
  double largest = 0;
  for (int token = 0; token < TOKENS; token++) {
    for (int row = 0; row < OUT; row++) {
      double sum = bias[row];
      for (int column = 0; column < IN; column++) sum += (double)weight[row][column] * x[token][column];
      double error = fabs(y[token][row] - fmax(sum, 0));
      if (error > largest || isnan(error)) largest = error;
    }
  }
  return largest;
}

int main(void) {
  fill((float *)weight, OUT * IN);
  fill(bias, OUT);
  fill((float *)x, TOKENS * IN);
  thin_tensor weight_view = thin_matrix(weight, THIN_F32, OUT, IN),
              bias_view = thin_vector(bias, THIN_F32, OUT);
  thin_tensor x_view = thin_matrix(x, THIN_F32, TOKENS, IN), y_view = thin_matrix(y, THIN_F32, TOKENS, OUT);

  thin_context *context;
  thin_context_options device = {.size = sizeof device, .device = THIN_CPU};
  check(thin_context_create(&device, &context));

  /* Prune in place. The first call to thin_pack gives the size, and the second packs. */
  check(thin_prune(context, &weight_view, &weight_view, NULL, NULL));
  thin_packed packed = {.size = sizeof packed, .pattern = THIN_2_4};
  check(thin_pack(context, &weight_view, &packed, NULL));
  packed.data = malloc(packed.bytes);
  check(thin_pack(context, &weight_view, &packed, NULL));

  /* With a plan, the call only says which kernel would run and what workspace it needs. */
  thin_linear_options options = {.size = sizeof options, .bias = &bias_view, .activation = THIN_RELU};
  thin_plan plan = {.size = sizeof plan};
  thin_call call = {.size = sizeof call, .plan = &plan};
  check(thin_linear(context, &x_view, &packed, &y_view, &options, &call));
  call = (thin_call){.size = sizeof call,
                     .workspace = malloc(plan.workspace_bytes),
                     .workspace_bytes = plan.workspace_bytes};
  check(thin_linear(context, &x_view, &packed, &y_view, &options, &call));

  double error = largest_error();
  printf("%s ran on %s\n", plan.kernel, thin_context_describe(context));
  printf("packed %zu bytes into %zu; largest error %.1e\n", sizeof weight, packed.bytes, error);
  free(call.workspace);
  free(packed.data);
  thin_context_destroy(context);
  return error < 1e-4 ? 0 : 1;
}
