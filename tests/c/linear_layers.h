/* thin_linear with any kind of weight, element by element against fp64 on the dequantised operands. */
#pragma once

#include "tensors.h"

typedef struct {
  int64_t rows, columns, tokens;
  arrangement x_layout, y_layout;
  bool has_bias;
  thin_activation activation;
} linear_case;

/* Whether x is multiplied as it is, is rounded to 8 bits by the call, or has been rounded already. */
typedef enum { WIDE_X, ROUNDED_X, READY_X } x_mode;

typedef struct {
  linear_case shape;
  x_mode mode;
  test_tensor weight, scale, x, x_scale, bias, y; /* only quantised layers have scales */
  thin_packed packed;
} layer;

linear_case draw_linear_case(void);

/* Random operands around a weight that is not 8-bit. */
layer layer_of(linear_case shape, const test_tensor *weight, thin_pattern pattern);

/* The same around random 8-bit values. */
layer eight_bit_layer(linear_case shape, thin_dtype value_dtype, thin_dtype dtype, x_mode mode);

/* And around random int4 values. */
layer int4_layer(linear_case shape, thin_dtype dtype, int64_t group_size);

/* Any of those three, with the 2:4 pattern. */
typedef struct {
  thin_dtype value_dtype, dtype; /* the first is zero unless the weights are quantised */
  x_mode mode;
  int64_t group_size;
} layer_kind;

layer_kind draw_layer_kind(void);
layer layer_of_kind(linear_case shape, layer_kind kind);

thin_status call_layer(const layer *l, const thin_call *call);

/* Downloads y. False if the kernel refuses the case. */
bool run_layer(const layer *l, const char *kernel);

/* 8-bit values times their rows' scales. */
double *dequantised(const test_tensor *values, const test_tensor *scale);

/* Each element of y before the activation, in fp64, and how far a kernel's own sum may stray from it. */
typedef struct {
  double sum, magnitude;
} exact_result;

exact_result *exact_results(const layer *l);

void check_result(const layer *l);

/* Both of those, and then free_test_memory. */
bool check_layer(layer l, const char *kernel);

/* Each layer feeds the next, and reuses the workspace that the one before may still be reading. */
void check_chain(layer *chain, size_t links);

/* For a layer of small whole numbers, whose sums are exact: checks the automatic choice at random places,
 * and that each kernel of the operation with `word` in its name then gives the same bits. */
void check_kernels_agree(const layer *l, const char *operation, const char *word);

/* A GPU kernel's name gives its tile as ROWSxTOKENS. CPU kernels get sizes at which they have seams. */
void tile_of(const char *kernel, int64_t *rows, int64_t *tokens);

/* Among the kernels whose x is 8-bit. */
static inline bool is_for_fp8_alone(const char *kernel) {
  return strstr(kernel, "promoted") || strstr(kernel, "256x176");
}

/* The parts that a kernel cuts K into. */
int64_t splits_of(const char *kernel);
