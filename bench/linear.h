/* The formats of a linear case (linear.c, grouped.c, inputs.c, eight_bit.c, int4.c). */
#pragma once

#include "bench.h"

typedef struct {
  thin_pattern pattern;
  thin_dtype value_dtype; /* of a quantised weight */
  enum { X_16_BIT, X_ROUNDED_IN_CALL, X_8_BIT, X_PRUNED, X_PRUNED_ACCUMULATED_FAST } x;
} linear_format;

/* The weight is then dense. */
static inline bool prunes_x(linear_format format) { return format.x >= X_PRUNED; }

thin_status run_linear_format(bench *run, const bench_case *shape, linear_format format);

/* The caller sets the first two fields, and for a stack the next two. */
typedef struct {
  bench *run;
  linear_format format;
  int64_t experts, busy_experts; /* all, and those that get tokens */
  thin_tensor x, y, weight;
  thin_tensor values, scale, x_values, x_scale; /* the same, quantised */
  thin_packed packed;                           /* the first of the copies */
  size_t copy_bytes;
  int64_t copies;
} linear_operands;

thin_status make_linear_operands(linear_operands *operands, const bench_case *shape);
thin_packed packed_copy(const linear_operands *operands, int64_t copy);
double looseness_of(const linear_operands *operands); /* for a product_check */

/* For a format that prunes x. The copies are those of the dense weight, or of its 8-bit values. */
thin_status make_input_operands(linear_operands *operands, const bench_case *shape, thin_tensor *pruned_x);
thin_status multiply_inputs(void *product, int64_t copy);

/* A measurement with its shape, bytes and multiply-adds. */
measurement least_work(const linear_operands *operands, const bench_case *shape);

/* The operation that the end of a name such as "decode-fp8" asks for, or the plain linear one. */
const bench_operation *split_format_suffix(const char *name, size_t *stem_length);

/* The nearest number to a standard normal one that is an 8-bit value times a fixed power of two. */
float on_8_bit_grid(float normal, thin_dtype value_dtype);

/* As case_random_matrix, on that grid unless `value_dtype` is zero. Every row holds the grid's largest
 * number, so quantising it changes nothing. */
thin_status case_grid_matrix(bench *run, int64_t rows, int64_t columns, thin_dtype value_dtype,
                             thin_tensor *matrix);

thin_status case_quantize(bench *run, const thin_tensor *matrix, thin_dtype value_dtype, thin_tensor *values,
                          thin_tensor *scale);

enum { INT4_GROUP_SIZE = 128 };

/* A random 2:4 weight, and the int4 values and the scales that stand for exactly that. */
thin_status case_int4_weight(bench *run, int64_t rows, int64_t columns, thin_tensor *weight,
                             thin_tensor *values, thin_tensor *scale);
