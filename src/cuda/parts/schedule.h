/* How the host tells banded_scheduler (scheduler.cuh) to deal out a product's tiles.
 *
 * Peers are blocks of a cluster that take neighbouring rows of the same tokens, and share x by multicast.
 * Splits take the same tile, and divide K. A cluster is one or the other, so at most one count exceeds 1.
 *
 * Tiles are numbered down one band of tokens after another. Where the last wave would be part empty, the last
 * rows of the last band are cut into more and lower tiles. Here, by their block, are nine tiles on six
 * blocks:
 *
 *     0 1 2          0 1 2
 *     0 1 2          0 1 2
 *     3 4 5    ->    3 4 5
 *     3 4 5          3 4 5
 *     0 1 2          0 1 2
 *     0 1 2          3 4 5
 *
 * Unlike stream-K, that needs no partial sums, and no block waits for another. */
#pragma once

#include "cuda/parts/divisor.h"

typedef struct {
  int peers; /* 1 or 2 */
  int splits;
  int row_tiles, token_tiles; /* the tiles of peers count as one */
  int band;                   /* token tiles that are walked together, so that their x stays in L2 */
  int cut_tiles, low_tiles;   /* the last so many whole tiles give way to so many low ones */
  int low_rows;               /* in each of those */
  divisor by_cluster, by_band_tiles, by_band, by_last_band;
} tile_schedule;

static inline int last_band_of(const tile_schedule *plan) { return (plan->token_tiles - 1) % plan->band + 1; }

/* The last step, since estimates can do without it. */
static inline void add_divisors(tile_schedule *plan) {
  const int band = (int)smaller(plan->band, plan->token_tiles);
  plan->by_cluster = divisor_of(plan->peers * plan->splits);
  plan->by_band_tiles = divisor_of(band * plan->row_tiles);
  plan->by_band = divisor_of(band);
  plan->by_last_band = divisor_of(last_band_of(plan));
}
