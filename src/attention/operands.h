/* The checks that every call of the attention family makes. */
#pragma once

#include "attention/format/problem.h"

/* The tensors of a call that have been checked so far. Inputs come first. */
typedef struct {
  struct {
    const thin_tensor *tensor;
    const char *name;
  } seen[12];
  int count;
} operand_list;

void remember(operand_list *list, const thin_tensor *tensor, const char *name);

/* These check a tensor, and copy its view to `kept`. An output must lie apart from all that came before. */
thin_status add_input(operand_list *list, thin_tensor *kept, const thin_tensor *given, const char *name,
                      thin_dtype dtype, int rank, const int64_t *shape);
thin_status add_output(operand_list *list, thin_tensor *kept, const thin_tensor *given, const char *name,
                       thin_dtype dtype, int rank, const int64_t *shape);

/* Fills in a problem whose layout has its sizes already. `v` may be null. */
thin_status describe_attention(attention_problem *p, operand_list *list, const thin_tensor *q,
                               const thin_tensor *k, const thin_tensor *v,
                               const thin_attention_options *options);
