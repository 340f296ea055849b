/* How the host tells banded_scheduler (scheduler.cuh) to deal out a product's tiles.
 *
 * Peers are blocks of a cluster that take neighbouring tiles, and share loads by multicast. Splits take the
 * same tile, and divide K. A cluster is one or the other, so at most one of the three counts exceeds 1.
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

typedef struct {
  int row_peers, token_peers; /* 1 or 2. Row peers share their x, and token peers their weights. */
  int splits;
  int row_tiles, token_tiles; /* the tiles of peers count as one */
  int band;                   /* token tiles that are walked together, so that their x stays in L2 */
  int cut_tiles, low_tiles;   /* the last so many whole tiles give way to so many low ones */
  int low_rows;               /* in each of those */
} tile_schedule;
