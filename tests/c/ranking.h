/* Choosing the highest scores by sorting. */
#pragma once

#include <stdlib.h>

#include "harness.h"

typedef struct {
  double score;
  int64_t index;
} candidate;

static inline int best_first(const void *first, const void *second) {
  const candidate *a = first, *b = second;
  if (!isnan(a->score) != !isnan(b->score)) return isnan(a->score) ? -1 : 1;
  if (a->score > b->score || a->score < b->score) return a->score > b->score ? -1 : 1;
  return a->index < b->index ? -1 : 1;
}

/* NaN is above infinity, and the earlier of two equals wins. */
static inline void keep_best(const double *scores, int64_t count, int64_t kept, bool *is_kept) {
  candidate *order = malloc((size_t)(count + 1) * sizeof *order);
  CHECK(order);
  for (int64_t at = 0; at < count; at++) order[at] = (candidate){scores[at], at};
  qsort(order, (size_t)count, sizeof *order, best_first);
  for (int64_t at = 0; at < count; at++) is_kept[order[at].index] = at < kept;
  free(order);
}

static inline void drop_share(const double *scores, int64_t count, double sparsity, bool *is_kept) {
  keep_best(scores, count, count - llround(sparsity * (double)count), is_kept);
}
