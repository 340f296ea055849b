/* Parameters of sm80_copy_rows and sm90_realign_rows. */
#pragma once

#include "core/common.h"

enum {
  COPY_TILE = 64,
  COPY_RUN = 1024,
  COPY_THREADS = 256,
  COPY_SHARED_BYTES = COPY_TILE * (COPY_TILE + 1) * 4
};

typedef struct {
  const uint16_t *from;
  uint16_t *to;
  int64_t rows, columns;
  int64_t row_stride, column_stride;
  int64_t padded_columns;
} copy_params;
