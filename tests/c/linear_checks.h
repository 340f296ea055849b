/* What the tests of the 16-bit and the 8-bit linear kernels share. */
#pragma once

#include <stdlib.h>

#include "harness.h"

/* Most of the tests' time goes here, in memory that they own. */
__attribute__((no_sanitize("address", "undefined"))) static inline void exact_dot(const double *a,
                                                                                  const double *b,
                                                                                  int64_t count, double *sum,
                                                                                  double *magnitude) {
  double total = *sum, size = fabs(total);
  for (int64_t at = 0; at < count; at++) {
    total += a[at] * b[at];
    size += fabs(a[at] * b[at]);
  }
  *sum = total;
  *magnitude = size;
}

/* A GPU kernel's name gives its tile as ROWSxTOKENS. CPU kernels have seams at multiples of these defaults.
 */
static inline void tile_of(const char *kernel, int64_t *rows, int64_t *tokens) {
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
