/* The quantised forms of a linear case. 8-bit operands are numbers that 8 bits hold exactly, so that the
 * dense product and the check see the very same ones. */
#include "quantize/eight_bit.h"
#include "linear.h"

#define MODES(X)                                                  \
  X(fp8, "-fp8", THIN_F8_E4M3, X_16_BIT)                          \
  X(int8, "-int8", THIN_I8, X_16_BIT)                             \
  X(int4, "-int4", THIN_I4, X_16_BIT)                             \
  X(fp8_dynamic, "-fp8-dynamic", THIN_F8_E4M3, X_ROUNDED_IN_CALL) \
  X(int8_dynamic, "-int8-dynamic", THIN_I8, X_ROUNDED_IN_CALL)    \
  X(fp8_fp8, "-fp8-fp8", THIN_F8_E4M3, X_8_BIT) X(int8_int8, "-int8-int8", THIN_I8, X_8_BIT)

#define RUNNER(name, suffix, ...)                                                 \
  static thin_status run_##name(bench *run, const bench_case *shape) {            \
    return run_linear_format(run, shape, (linear_format){THIN_2_4, __VA_ARGS__}); \
  }
MODES(RUNNER)

#define ROW(name, suffix, ...) {suffix, {"linear_" #name, run_##name}},
static const struct {
  const char *suffix;
  bench_operation operation;
} modes[] = {MODES(ROW)};

const bench_operation *split_format_suffix(const char *name, size_t *stem_length) {
  for (const char *dash = name; (dash = strchr(dash, '-')); dash++) {
    for (size_t at = 0; at < COUNT_OF(modes); at++) {
      if (strcmp(dash, modes[at].suffix) != 0) continue;
      *stem_length = (size_t)(dash - name);
      return &modes[at].operation;
    }
  }
  *stem_length = strlen(name);
  return &linear_operation;
}

/* The limit stands for 4 or 7 standard deviations. */
float on_8_bit_grid(float normal, thin_dtype value_dtype) {
  float limit = value_dtype == THIN_I8 ? INT8_LIMIT : E4M3_LIMIT, steps = value_dtype == THIN_I8 ? 32 : 64;
  return byte_to_float(float_to_byte(fminf(fmaxf(normal * steps, -limit), limit), value_dtype), value_dtype) /
         steps;
}

thin_status case_quantize(bench *run, const thin_tensor *matrix, thin_dtype value_dtype, thin_tensor *values,
                          thin_tensor *scale) {
  *values = thin_matrix(NULL, value_dtype, matrix->shape[0], matrix->shape[1]);
  *scale = thin_vector(NULL, THIN_F32, matrix->shape[0]);
  TRY(case_allocate(run, (size_t)(matrix->shape[0] * matrix->shape[1]), &values->data));
  TRY(case_allocate(run, (size_t)matrix->shape[0] * sizeof(float), &scale->data));
  return thin_quantize(run->context, matrix, values, scale, NULL);
}
