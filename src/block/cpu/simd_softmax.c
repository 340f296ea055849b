/* Block-sparse softmax, a row at a time. The row is read again for each pass, from the cache, so it may be of
 * any length and needs no workspace. */
#include <float.h>

#include "block/cpu/lines.h"

/* One row of a line. Its elements are numbered along its stored blocks. */
typedef struct {
  const softmax_problem *p;
  line_work line;
  int batch, head, row;
} sparse_row;

#define FOR_EACH_VECTOR(r, entry, column)                                                              \
  for (const layout_entry *(entry) = (r)->line.entries; (entry) < (r)->line.entries + (r)->line.count; \
       (entry)++)                                                                                      \
    for (int(column) = 0; (column) < (r)->p->layout.block; (column) += LANES)

ALWAYS_INLINE vec load(const sparse_row *r, const thin_tensor *from, const layout_entry *entry, int column) {
  int64_t at = offset_in(from, r->batch, r->line.slot_base + entry->slot, r->row, column);
  return vec_load_strided(from->data, from->dtype, at, from->strides[3], LANES);
}

ALWAYS_INLINE void store(const sparse_row *r, const layout_entry *entry, int column, vec values) {
  const thin_tensor *to = &r->p->out;
  int64_t at = offset_in(to, r->batch, r->line.slot_base + entry->slot, r->row, column);
  vec_store_strided(to->data, to->dtype, at, to->strides[3], LANES, values);
}

ALWAYS_INLINE vec load_scores(const sparse_row *r, const layout_entry *entry, int column) {
  const softmax_problem *p = r->p;
  const int i = r->line.index * p->layout.block + r->row, j = entry->index * p->layout.block + column;
  vec scores = p->scale * load(r, &p->in, entry, column);
  for (const thin_tensor *mask = p->masks; mask < p->masks + p->mask_count; mask++) {
    int64_t at = offset_in(mask, r->batch, r->head, i, j);
    if (mask->dtype != THIN_U8) {
      scores += vec_load_strided(mask->data, mask->dtype, at, mask->strides[3], LANES);
      continue;
    }
    ivec kept = {0};
    for (int lane = 0; lane < LANES; lane++)
      kept[lane] = ((const uint8_t *)mask->data)[at + lane * mask->strides[3]];
    scores = vec_select(kept != 0, scores, vec_splat(-INFINITY));
  }
  if (!p->is_causal || j + LANES - 1 <= i) return scores;
  ivec columns = {0};
  UNROLL for (int lane = 0; lane < LANES; lane++) columns[lane] = j + lane;
  return vec_select(columns <= i, scores, vec_splat(-INFINITY));
}

static float sum_of_lanes(vec values) {
  float sum = 0;
  for (int lane = 0; lane < LANES; lane++) sum += values[lane];
  return sum;
}

/* A row with nothing visible keeps -FLT_MAX as its peak, and not -inf, whose difference from itself is NaN.
 */
static void forward(const sparse_row *r) {
  vec peaks = vec_splat(-FLT_MAX), sums = {0};
  FOR_EACH_VECTOR(r, entry, column) {
    vec scores = load_scores(r, entry, column);
    peaks = vec_select(scores > peaks, scores, peaks);
  }
  float peak = peaks[0];
  for (int lane = 1; lane < LANES; lane++) peak = peaks[lane] > peak ? peaks[lane] : peak;
  FOR_EACH_VECTOR(r, entry, column) { sums += vec_exp(load_scores(r, entry, column) - peak); }
  const float sum = sum_of_lanes(sums), reciprocal = sum == 0 ? 0 : 1 / sum;
  FOR_EACH_VECTOR(r, entry, column) {
    store(r, entry, column, reciprocal * vec_exp(load_scores(r, entry, column) - peak));
  }
}

static void backward(const sparse_row *r) {
  const softmax_problem *p = r->p;
  vec dots = {0};
  FOR_EACH_VECTOR(r, entry, column) {
    dots = vec_fma(load(r, &p->y, entry, column), load(r, &p->in, entry, column), dots);
  }
  const float dot = sum_of_lanes(dots);
  FOR_EACH_VECTOR(r, entry, column) {
    store(r, entry, column,
          p->scale * load(r, &p->y, entry, column) * (load(r, &p->in, entry, column) - dot));
  }
}

static void normalise_line(const void *problem, int64_t item) {
  const softmax_problem *p = problem;
  const int lines = p->layout.lengths[BY_ROW];
  sparse_row r = {p, .batch = (int)(item / lines / p->heads), .head = (int)(item / lines % p->heads)};
  r.line = layout_work(&p->layout, BY_ROW, r.batch, r.head, (int)(item % lines));
  for (; r.row < p->layout.block; r.row++) (p->is_backward ? backward : forward)(&r);
}

static thin_status launch(const kernel_job *call) {
  const softmax_problem *p = call->problem;
  zero_spare_slots(&p->layout, &p->out, p->heads);
  cpu_deal_items(call->context, (int64_t)p->batch * p->heads * p->layout.lengths[BY_ROW],
                 16 * blocks_in_all(&p->layout, p->batch, p->heads) * p->layout.block * p->layout.block,
                 normalise_line, p);
  return THIN_OK;
}

const kernel VECTOR_NAME(block_softmax)[] = {
    {VECTOR_LABEL "_softmax", VECTOR_TARGET, DTYPES_FLOAT, .launch = launch},
    {0},
};
