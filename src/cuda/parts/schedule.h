/* How the host tells banded_scheduler (scheduler.cuh) to deal out a product's tiles.
 *
 * Peers are blocks of a cluster that take neighbouring tiles, and share loads by multicast. Splits take the
 * same tile, and divide K. A cluster is one or the other, so at most one of the three counts exceeds 1. */
#pragma once

typedef struct {
  int row_peers, token_peers; /* 1 or 2. Row peers share their x, and token peers their weights. */
  int splits;
  int row_tiles, token_tiles; /* the tiles of peers count as one */
  int band;                   /* token tiles that are walked together, so that their x stays in L2 */
} tile_schedule;
