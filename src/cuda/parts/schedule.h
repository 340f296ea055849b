/* How the host tells banded_scheduler (scheduler.cuh) to deal out a product's tiles.
 *
 * A cluster is either two peers, which take neighbouring rows of the same tokens and share their loads of x,
 * or several splits, which take the same tile and divide K. */
#pragma once

typedef struct {
  int peers, splits;          /* at least one of them is 1 */
  int row_tiles, token_tiles; /* a pair's two tiles count as one */
  int band;                   /* token tiles that are walked together, so that their x stays in L2 */
} tile_schedule;
