/* What rounding to 8 bits shares between the host and the GPU. */
#pragma once

#include "quantize/eight_bit.h"

enum { QUANTIZE_THREADS = 256 };

typedef struct {
  thin_tensor matrix; /* an 8-bit one is only copied, and no scale is written */
  thin_tensor values; /* it may have more columns, which become zero */
  thin_tensor scale;
  bool is_aligned; /* the matrix is 16-bit, and both have rows of whole, aligned pieces of eight */
} quantize_problem;
