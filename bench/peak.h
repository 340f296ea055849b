/* The loops of simd_peak.c. An item of either is one piece. */
#pragma once

#include "core/context.h"

enum { PEAK_PIECE_BYTES = 257 * 512 * 8, PEAK_PIECE_MULTIPLY_ADDS = 3 << 20 };

typedef struct {
  kernel_target target;
  thin_task read, multiply;
} peak_loops;

extern const peak_loops peak_avx512[], peak_avx2[], peak_plain[];
