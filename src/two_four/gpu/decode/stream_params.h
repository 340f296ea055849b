/* What the few-token kernels for quantised weights share with their launch code. */
#pragma once

#include "two_four/gpu/params.h"

/* X(rows, tokens, warps, steps in flight for each warp). W8A8 is int8 only: Hopper has fp8 only in wgmma. */
#define SM80_W8_STREAM_TILES(X) X(32, 16, 8, 3)
#define SM90_W8_STREAM_TILES(X) X(16, 8, 16, 4) X(32, 8, 16, 2) X(64, 8, 8, 4)
#define SM80_W8A8_STREAM_TILES(X) X(16, 16, 8, 3)
#define SM90_W8A8_STREAM_TILES(X) X(16, 8, 8, 4)
#define SM80_W4_STREAM_TILES(X) X(32, 16, 8, 2)
#define SM90_W4_STREAM_TILES(X) X(16, 8, 16, 3) X(32, 8, 16, 2) X(32, 8, 8, 4) X(64, 8, 8, 2)

/* The padding spreads the tokens over all banks. */
#define STREAM_X_PITCH(form) (X_TILES_OF(form) * X_STEP_BYTES + 16)

HOST_DEVICE int stream_stage_bytes(packed_form form, int rows, int tokens) {
  return rows * SLAB_BYTES_OF(form) / SLAB_ROWS + tokens * STREAM_X_PITCH(form);
}
