/* Test tensors: a view on the device and a mirror on the host, in awkward layouts, surrounded by NaN. */
#pragma once

#include "harness.h"

/* How the last two axes lie in memory. */
typedef enum {
  TIGHT,      /* row-major with no guard bands, so that sanitizers see a stray read */
  PLAIN,      /* row-major */
  SLICED,     /* gaps between rows, which stay 16-byte aligned */
  ODD,        /* starts at an odd element, with an odd pitch */
  TRANSPOSED, /* column-major */
  BACKWARDS,  /* negative strides, skipping every other element */
  ARRANGEMENTS,
} arrangement;

typedef struct {
  thin_tensor view;
  int64_t count;
  char *host, *device; /* the whole buffers, guards included */
  size_t bytes;
  int64_t start; /* of the view, in elements */
} test_tensor;

/* Every byte starts as 0xFF, on both sides. */
test_tensor make_tensor(thin_dtype dtype, int rank, const int64_t *shape, arrangement layout);
test_tensor make_matrix(thin_dtype dtype, int64_t rows, int64_t columns, arrangement layout);
test_tensor make_vector(thin_dtype dtype, int64_t length, arrangement layout);

/* These use the mirror, and number the elements in row-major order. */
void *element_at(const test_tensor *tensor, int64_t index);
float get(const test_tensor *tensor, int64_t index);
void set(const test_tensor *tensor, int64_t index, float value);
double *as_doubles(const test_tensor *tensor);

void upload(const test_tensor *tensor);
void fill_normal(const test_tensor *tensor, float scale); /* and upload */

/* Also checks that nothing between or around the elements was written. */
void download(const test_tensor *tensor);

void check_untouched(const test_tensor *tensor);

/* A call with the workspace that `plan` asks for, at an odd address and full of NaN. Download `workspace`
 * after it. */
thin_call call_for_plan(const thin_plan *plan, test_tensor *workspace);

/* The types that the device's tuned kernels take; zero past the last. */
thin_dtype tested_dtype(int index);
