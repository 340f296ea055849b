/* Choosing blocks and filling in for the dropped ones, as kernels on any device see it.
 *
 * Two kinds of sample query attend to every block of keys, one block at a time:
 *
 *   a block row's mean query   gives each of the row's blocks a score, which becomes its rank
 *   a probe, one real query    gives its weight and its partial result for each block
 *
 * Ranks fall into levels. A probe's partial results, added up level by level, are its result under each mask
 * that a head could take. So one pass over the keys measures the error of them all. */
#pragma once

#include "attention/format/problem.h"

enum {
  MOST_PROBES = 256,
  LEVELS = 48,
  SLICE = 64,        /* a probe's error is summed over this many columns of its result at a time */
  COUNTS_PITCH = 64, /* each batch entry's log_counts are padded to a multiple of this */
};

/* The samples attend after the first step. */
typedef enum { FIND_SPANS, RANK_ROWS, MEASURE_PROBES, SUM_LEVELS, MARK_ROWS, REPORT_HEADS } selection_step;

/* In base-2 logarithms: a block's share of a probe's denominator, and that of the block's stand-in. */
typedef struct __attribute__((aligned(8))) {
  float exact, stand_in;
} block_weight;

typedef struct {
  float error, bound; /* the estimate, and the same with a margin for its sampling error */
} level_estimate;

typedef struct {
  int32_t kept, visible;
} row_count;

/* From the first query that is not padding to the last. It is never empty. */
typedef struct {
  int32_t first, count;
} query_span;

/* A tensor that the call lacks has no data. */
typedef struct {
  attention_problem attention; /* its layout has sizes, and no arrays */
  thin_tensor mask, always, query_mask, kept, error;
  thin_budget budget;
  float amount;
  int32_t is_filled;
  int32_t offset; /* query i's own key is i + offset */
  int32_t probes; /* of each head; none unless an error is estimated */

  /* The rest lies in the workspace. The means are [batch, heads or key heads, blocks, size]. */
  thin_tensor mean_q, mean_k, mean_v;
  float *log_counts; /* [batch][columns]: log2 of how many real keys a block has */

  /* Planes go a few at a time, which bounds the workspace. These arrays are for those at hand. */
  int32_t first_plane, planes;
  selection_step step;
  float *ranks;          /* [planes][rows][columns]: a base-2 score, until RANK_ROWS ranks it */
  block_weight *weights; /* [planes][probes][columns] */
  thin_tensor partials;  /* [planes, columns, probes, size], bf16: softmax(scores) * v in one block */
  float *squares;        /* [planes][LEVELS + 1][probes][slices]: of the errors, and of the exact result */
  level_estimate *estimates; /* [planes][LEVELS] */
  query_span *spans;         /* [planes] */
  row_count *counts;         /* [planes][rows] */
} selection_problem;

/* The mean of each block's real tokens. */
typedef struct {
  thin_tensor from, to, mask;
  float *log_counts; /* optional; the first head writes them */
  int32_t block;
} pooling;

typedef struct {
  int32_t batch, head;
} plane_place;

HOST_DEVICE plane_place place_of(const selection_problem *s, int plane) {
  const plane_place place = {(s->first_plane + plane) / s->attention.heads,
                             (s->first_plane + plane) % s->attention.heads};
  return place;
}

HOST_DEVICE int block_rows(const selection_problem *s) { return s->attention.layout.lengths[BY_ROW]; }
HOST_DEVICE int block_columns(const selection_problem *s) { return s->attention.layout.lengths[BY_COLUMN]; }
HOST_DEVICE int slices_of(const selection_problem *s) { return (s->attention.size + SLICE - 1) / SLICE; }

HOST_DEVICE float *log_counts_of(float *log_counts, int64_t columns, int batch) {
  return log_counts + batch * round_up(columns, COUNTS_PITCH);
}

HOST_DEVICE uint8_t *mask_at(const thin_tensor *mask, plane_place place, int row, int column) {
  return (uint8_t *)mask->data + token_offset(mask, place.batch, place.head, row) + column * mask->strides[3];
}

/* Under a padding mask [batch, tokens], which may be absent. */
HOST_DEVICE bool is_real_token(const thin_tensor *mask, int batch, int token) {
  return !mask->data || ((const uint8_t *)mask->data)[batch * mask->strides[0] + token * mask->strides[1]];
}

HOST_DEVICE int last_query_of_row(const selection_problem *s, int row) {
  return (int)smaller((int64_t)(row + 1) * s->attention.layout.block, s->attention.lengths[BY_ROW]) - 1;
}

/* How many blocks hold a key that the query sees under the causal rule. */
HOST_DEVICE int columns_seen(const selection_problem *s, int query) {
  const int last = last_key_seen(&s->attention, query);
  return last < 0 ? 0 : last / s->attention.layout.block + 1;
}

/* How many blocks the causal rule leaves whole for every query of a row. */
HOST_DEVICE int whole_columns(const selection_problem *s, int row) {
  const attention_problem *p = &s->attention;
  const int seen = last_key_seen(p, row * p->layout.block) + 1;
  return seen == p->lengths[BY_COLUMN] ? block_columns(s) : seen < 0 ? 0 : seen / p->layout.block;
}

/* One from each of `probes` equal stretches. A hash picks it, lest probes line up with an image's columns. */
HOST_DEVICE int query_in_span(query_span span, int probes, int head, int probe) {
  const int first = (int)((int64_t)probe * span.count / probes),
            end = (int)((int64_t)(probe + 1) * span.count / probes);
  uint32_t hash = ((uint32_t)head * MOST_PROBES + (uint32_t)probe + 1) * 0x9E3779B1U;
  hash = (hash ^ hash >> 15) * 0x85EBCA6BU;
  return span.first + first + (end > first ? (int)((hash ^ hash >> 13) % (uint32_t)(end - first)) : 0);
}

HOST_DEVICE int query_of_probe(const selection_problem *s, int plane, int probe) {
  return query_in_span(s->spans[plane], s->probes, place_of(s, plane).head, probe);
}

/* A sample query: where its elements start, in q or in mean_q, and the last key that it sees. */
typedef struct {
  int64_t start;
  int32_t last_key;
} sample;

HOST_DEVICE int count_samples(const selection_problem *s, bool of_probes) {
  return of_probes ? s->probes : block_rows(s);
}

/* Numbers past the last repeat it. */
HOST_DEVICE sample find_sample(const selection_problem *s, bool is_probe, int plane, int number) {
  const plane_place place = place_of(s, plane);
  number = (int)smaller(number, count_samples(s, is_probe) - 1);
  const int query = is_probe ? query_of_probe(s, plane, number) : last_query_of_row(s, number);
  const sample found = {is_probe ? token_offset(&s->attention.q, place.batch, place.head, query)
                                 : token_offset(&s->mean_q, place.batch, place.head, number),
                        last_key_seen(&s->attention, query)};
  return found;
}

/* The weights are those of block_weight. Only a probe has a stand-in. */
HOST_DEVICE void record_sample(const selection_problem *s, bool is_probe, int plane, int number, int column,
                               float lse, float stand_in) {
  const int count = count_samples(s, is_probe);
  if (number >= count) return;
  const int64_t at = ((int64_t)plane * count + number) * block_columns(s) + column;
  if (is_probe) {
    const block_weight weight = {lse, stand_in};
    s->weights[at] = weight;
  } else {
    s->ranks[at] = lse;
  }
}

HOST_DEVICE int64_t count_items(const selection_problem *s) {
  const int each = s->step == MEASURE_PROBES                          ? s->probes * slices_of(s)
                   : s->step == SUM_LEVELS                            ? LEVELS
                   : s->step == FIND_SPANS || s->step == REPORT_HEADS ? 1
                                                                      : block_rows(s);
  return (int64_t)s->planes * each;
}

/* MEASURE_PROBES keeps a sum of results and a sum of weights for each level. */
enum { SCRATCH_FLOATS = LEVELS * (SLICE + 1) };
