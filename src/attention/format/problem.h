/* A checked attention call, as kernels on any device see it. */
#pragma once

#include "core/layout_view.h"
#include "thinmat.h"

enum { MAX_HEAD_SIZE = 256 };

#define LOG2_E 1.44269504088896341F
#define LN_2 0.693147180559945309F

/* A tensor that the call lacks has no data. */
typedef struct {
  layout_view layout;
  thin_tensor q, k, v, o, lse, key_mask;
  thin_tensor d_o, d_lse, dq, dk, dv;
  int32_t batch, heads, key_heads, size;
  int32_t group;      /* how many heads share a key head */
  int32_t lengths[2]; /* the queries and the keys, by layout_side */
  int32_t diagonal;   /* query i sees the keys up to i + diagonal, so without causality it is the last key */
  float scale, scale_log2;
} attention_problem;

/* The queries have q, d_o and o, in that order, and the keys have k and v. */
HOST_DEVICE const thin_tensor *attention_operand(const attention_problem *p, int side, int which) {
  if (side == BY_COLUMN) return which == 0 ? &p->k : &p->v;
  return which == 0 ? &p->q : which == 1 ? &p->d_o : &p->o;
}

/* In elements, for a tensor of rank 3 or 4. */
HOST_DEVICE int64_t token_offset(const thin_tensor *tensor, int batch, int head, int token) {
  return batch * tensor->strides[0] + head * tensor->strides[1] + token * tensor->strides[2];
}

/* Negative if the query comes before every key. */
HOST_DEVICE int last_key_seen(const attention_problem *p, int query) {
  const int last = p->lengths[BY_COLUMN] - 1;
  return query + p->diagonal < last ? query + p->diagonal : last;
}

/* The entries of a line that `count` tokens from `first` on can meet under the causal rule. */
typedef struct {
  const layout_entry *entries;
  int32_t count;
} entry_span;

HOST_DEVICE int entries_before(const layout_entry *entries, int count, int index) {
  int low = 0;
  while (low < count) {
    const int middle = (low + count) / 2;
    if (entries[middle].index < index) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

HOST_DEVICE entry_span visible_entries(const attention_problem *p, int side, int batch, int head, int first,
                                       int count) {
  const layout_view *layout = &p->layout;
  const layout_line line =
      layout->lines[side][layout_line_at(layout, side, batch, head, first / layout->block)];
  entry_span span = {layout_entries(layout, side, batch) + line.first, line.count};
  if (side == BY_ROW) {
    const int last = last_key_seen(p, first + count - 1);
    if (last < p->lengths[BY_COLUMN] - 1)
      span.count = last < 0 ? 0 : entries_before(span.entries, span.count, last / layout->block + 1);
  } else if (first > p->diagonal) {
    const int skipped = entries_before(span.entries, span.count, (first - p->diagonal) / layout->block);
    span.entries += skipped;
    span.count -= skipped;
  }
  return span;
}
