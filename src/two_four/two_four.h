/* What the files of the 2:4 family share on the host. */
#pragma once

#include "core/kernel.h"
#include "core/weights.h"
#include "quantize/quantize.h"
#include "two_four/descriptor.h"

extern const weight_format two_four_format;
extern const kernel_table two_four_convert_table, two_four_linear_table, two_four_prune_and_pack_table,
    two_four_decay_table;

/* For 8-bit weights. A W8 kernel is listed by the type of x, and a W8A8 kernel by that of the values. */
extern const kernel_table two_four_linear_w8_table, two_four_linear_w8a8_table;

/* For int4 weights, by the type of x. */
extern const kernel_table two_four_linear_w4_table;

/* The same four kinds, for stacks. */
extern const kernel_table two_four_grouped_table, two_four_grouped_w8_table, two_four_grouped_w8a8_table,
    two_four_grouped_w4_table;

thin_status two_four_linear(const thin_context *context, const thin_tensor *x, const thin_packed *weight,
                            const thin_tensor *y, const thin_linear_options *options, const thin_call *call);

typedef struct {
  thin_tensor x, y;
  linear_part parts[THIN_MAX_PARTS]; /* none is empty */
  int part_count;
  bool is_gated; /* y is activation(part 0) * part 1. Otherwise the parts' results lie side by side. */
  thin_activation activation;
  thin_dtype dtype;
  int64_t tokens, rows, columns; /* the rows of all parts */
  packed_form form;

  /* For quantised weights. For others, `value_dtype` is `dtype` and the rest is zero. */
  thin_dtype value_dtype;
  bool quantizes_x, leans;
  int64_t group_size;  /* of int4 */
  thin_tensor x_scale; /* when x is 8-bit */

  /* For a grouped product, whose parts are the first expert's. For others, all are zero. */
  int64_t experts;
  int64_t expert_bytes, expert_bias_stride; /* from one expert's weight, or bias, to the next */
  thin_tensor offsets;
} linear_problem;

/* Completes a problem that has its parts, from checked arguments. `weight` is any of the parts. */
void two_four_describe_product(linear_problem *p, const thin_tensor *x, const thin_packed *weight,
                               const thin_tensor *y, const thin_linear_options *settings);

/* The table that serves the problem, and the dispatch of it. */
const kernel_table *two_four_table_for(const linear_problem *p);
thin_status two_four_multiply(const thin_context *context, const linear_problem *p, const thin_call *call);

/* For a linear job: the workspace that with_rounded_x takes, and a copy of its problem whose x is 8-bit if
 * the weight quantises x. */
static inline size_t rounded_x_bytes(const kernel_job *job) {
  const linear_problem *p = job->problem;
  return p->quantizes_x ? rounded_operand_bytes(job, &p->x, p->value_dtype) : 0;
}

static inline thin_status with_rounded_x(const kernel_job *job, linear_problem *p) {
  *p = *(const linear_problem *)job->problem;
  return p->quantizes_x ? round_operand(job, &p->x, &p->x_scale, p->value_dtype) : THIN_OK;
}
