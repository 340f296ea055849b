/* The descriptor of a 2:4 weight: its form, its size, and where its parts lie. */
#pragma once

#include "core/weights.h"
#include "two_four/format/form.h"

/* The descriptor of a weight on this device, without its data. */
thin_packed two_four_describe(const thin_context *context, thin_dtype dtype, int64_t rows, int64_t columns);

/* The same for a quantised weight, with the choices that the caller made in `given`. */
thin_status two_four_describe_quantized(const thin_context *context, const thin_tensor *values,
                                        int64_t columns, const thin_packed *given, thin_packed *made);

/* Gives `made` the memory of the caller's descriptor, if there is any yet. */
thin_status two_four_adopt_storage(const thin_packed *given, thin_packed *made);

/* The same, after making it a stack if the caller asked for one. */
thin_status two_four_adopt_choices(const thin_context *context, const thin_packed *given, thin_packed *made);

/* Whether its values decide if it has FORM_LEANS. */
bool two_four_can_lean(const thin_context *context, const thin_packed *packed);

/* That a descriptor is one that packing made for this device. Copies it to `weight`. */
thin_status two_four_check_packed(const thin_context *context, const thin_packed *packed,
                                  thin_packed *weight);

static inline packed_form two_four_form(const thin_packed *packed) {
  return (packed_form)(packed->form & ~FORM_LEANS);
}

/* The type of the values in a packed weight. */
static inline thin_dtype two_four_value_dtype(const thin_packed *packed) {
  return packed->value_dtype ? packed->value_dtype : packed->dtype;
}

/* A stack is its experts' packed weights, one after another. This gives the first, whose `bytes` reach to the
 * next. A weight that is no stack is its own first expert. */
thin_packed two_four_first_expert(const thin_packed *packed);

/* One weight of a product. */
typedef struct {
  const char *weight;
  const float *scale; /* if it is 8-bit */
  thin_tensor bias;   /* its data is null when there is none */
  int64_t rows;
  const char *int4_scales; /* on the CPU, where they lie apart from the values */
} linear_part;

/* Some rows of a weight that is no stack, without a bias. `first_row` starts a slab. */
linear_part two_four_part(const thin_packed *weight, int64_t first_row, int64_t rows);
