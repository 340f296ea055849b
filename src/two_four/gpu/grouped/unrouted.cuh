// The rows of a grouped product's y that come after the last expert's.
#pragma once

#include "cuda/parts/grouped_scheduler.cuh"
#include "two_four/gpu/params.h"

// The first `threads` threads of every block share the work, once their scheduler has started.
DEVICE void zero_unrouted_tokens(const linear_params &p, const grouped_schedule &plan, int threads) {
  const int routed = load_shared<grouped_totals>(shared_base() + plan.list_at).tokens;
  KEEP_ROLLED for (int token = routed + block_index(); token < p.tokens; token += grid_blocks()) {
    uint16_t *row = p.y + token * p.y_token_stride;
    if (p.y_is_aligned) {
      KEEP_ROLLED for (int at = thread_index(); at < p.y_columns / 8; at += threads)
          store_global((packet<uint32_t, 4> *)row + at, {});
    } else {
      KEEP_ROLLED for (int at = thread_index(); at < p.y_columns; at += threads)
          store_global(row + at * p.y_row_stride, {});
    }
  }
}
