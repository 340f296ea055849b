/* What the host can say of a grouped product on any GPU, without seeing its routing. */
#pragma once

#include "cuda/parts/grouped_schedule.h"
#include "two_four/gpu/launch.h"

/* Under any routing, since each expert may end in a short tile. It is exact for a plain product. */
static inline int64_t most_token_tiles(const linear_problem *p, int tile_tokens) {
  return smaller(p->tokens, (p->tokens + larger(p->experts, 1) * (tile_tokens - 1)) / tile_tokens);
}

static inline grouped_schedule grouped_schedule_of(const linear_problem *p, int tile_rows, int band) {
  return (grouped_schedule){.offsets = p->offsets.data,
                            .offsets_stride = p->offsets.strides[0],
                            .experts = (int)p->experts,
                            .row_tiles = (int)divide_up(p->rows, tile_rows),
                            .band = band};
}

/* Microseconds under random routing, given the kernel's estimate for a plain product. */
double grouped_cost(const kernel_job *job, int tile_rows, double (*plain_cost)(const kernel_job *));
