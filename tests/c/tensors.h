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
  DRAWN = ARRANGEMENTS, /* any order of axes, gaps, directions and alignment */
} arrangement;

typedef struct {
  thin_tensor view;
  int64_t count;
  char *host, *device; /* the whole buffers, guards included */
  size_t bytes;
  int64_t start; /* of the view, in elements */
} test_tensor;

/* Every byte starts as 0xFF, on both sides. In a property test, every tensor is DRAWN whatever is asked. */
test_tensor make_tensor(thin_dtype dtype, int rank, const int64_t *shape, arrangement layout);
test_tensor make_matrix(thin_dtype dtype, int64_t rows, int64_t columns, arrangement layout);
test_tensor make_vector(thin_dtype dtype, int64_t length, arrangement layout);

/* Guarded, contiguous bytes, `offset` past an aligned address. */
test_tensor make_bytes(size_t count, int64_t offset);

/* For a packed weight or a layout. It holds NaN, and in a property test is aligned to as little as 16 bytes.
 */
void *descriptor_memory(size_t bytes);

/* Sometimes, in a property test, gives one of the first `axes` axes of a filled input a stride of zero. */
void draw_broadcast(test_tensor *tensor, int axes);

/* These use the mirror, and number the elements in row-major order. */
void *element_at(const test_tensor *tensor, int64_t index);
static inline uint8_t *byte_at(const test_tensor *tensor, int64_t index) { return element_at(tensor, index); }
float get(const test_tensor *tensor, int64_t index);
void set(const test_tensor *tensor, int64_t index, float value);
double *as_doubles(const test_tensor *tensor);
thin_tensor mirror_of(const test_tensor *tensor);
char *copy_of_mirror(const test_tensor *tensor);

void upload(const test_tensor *tensor);
void fill_normal(const test_tensor *tensor, float scale); /* and upload */

/* Also checks that nothing between or around the elements was written. */
void download(const test_tensor *tensor);

void check_untouched(const test_tensor *tensor);

thin_call call_with_workspace(size_t bytes);

/* Equal, or both NaN. */
static inline bool is_same(double a, double b) { return a == b || (isnan(a) && isnan(b)); }

float rounded_to(thin_dtype dtype, float value);

/* `magnitude` receives the sum of the terms' magnitudes. */
double exact_dot(const double *a, int64_t a_step, const double *b, int64_t b_step, int64_t count,
                 double *magnitude);
