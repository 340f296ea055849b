/* Packed blocks times a few tokens. A vector runs along k, so the blocks stream from memory as they lie. */
#include "block/cpu_lines.h"

enum { PREFETCH_BYTES = 2048 };

ALWAYS_INLINE void add_block(vec *sums, const char *weights, int64_t pitch, const vec *x, int block,
                             thin_dtype dtype) {
  const int64_t bytes = dtype == THIN_F32 ? 4 : 2;
  for (int i = 0; i < block; i++, weights += pitch * bytes) {
    vec sum = sums[i];
    UNROLL for (int k = 0; k < block; k += LANES) {
      if (k * bytes % 64 == 0) __builtin_prefetch(weights + k * bytes + PREFETCH_BYTES);
      sum = vec_fma(vec_load_as(weights, dtype, k), x[k / LANES], sum);
    }
    sums[i] = sum;
  }
}

ALWAYS_INLINE void add_block_of(vec *sums, const char *weights, int64_t pitch, const vec *x, int block,
                                thin_dtype dtype) {
  switch (block) {
    case 16: add_block(sums, weights, pitch, x, 16, dtype); break;
    case 32: add_block(sums, weights, pitch, x, 32, dtype); break;
    case 64: add_block(sums, weights, pitch, x, 64, dtype); break;
    default: add_block(sums, weights, pitch, x, MAX_BLOCK, dtype); break;
  }
}

static void multiply_token(const block_product *p, int batch, int head, const line_work *line, int64_t j) {
  const thin_tensor *own = &p->own, *other = &p->other;
  const int block = p->layout.block, bytes = dtype_bytes(own->dtype);
  vec sums[MAX_BLOCK], x[MAX_BLOCK / LANES];
  memset(sums, 0, (size_t)block * sizeof sums[0]);
  for (const layout_entry *entry = line->entries; entry < line->entries + line->count; entry++) {
    for (int64_t at = 0, k = (int64_t)entry->index * block; at < block / LANES; at++, k += LANES) {
      x[at] = vec_load_strided(other->data, other->dtype, offset_in(other, batch, head, j, k),
                               other->strides[3], other->shape[3] - k);
    }
    const char *weights =
        (const char *)own->data + bytes * offset_in(own, batch, line->slot_base + entry->slot, 0, 0);
    switch (own->dtype) {
      case THIN_F16: add_block_of(sums, weights, own->strides[2], x, block, THIN_F16); break;
      case THIN_BF16: add_block_of(sums, weights, own->strides[2], x, block, THIN_BF16); break;
      default: add_block_of(sums, weights, own->strides[2], x, block, THIN_F32); break;
    }
  }
  for (int i = 0; i < block; i += LANES) {
    vec totals = {0};
    for (int at = 0; at < LANES * LANES; at++) totals[at / LANES] += sums[i + at / LANES][at % LANES];
    finish_along_i(p, batch, head, (int64_t)line->index * block + i, j, totals);
  }
}

/* After the first token, the line's blocks are in the cache. */
static void multiply_line(const void *problem, int64_t item) {
  const block_product *p = problem;
  const int lines = p->layout.lengths[p->side], batch = (int)(item / lines / p->heads),
            head = (int)(item / lines % p->heads);
  const line_work line = layout_work(&p->layout, p->side, batch, head, (int)(item % lines));
  for (int64_t j = 0; j < p->other.shape[2]; j++) multiply_token(p, batch, head, &line, j);
}

static const char *refuses(const kernel_job *call) {
  const block_product *p = call->problem;
  return p->is_sampled || p->own.strides[3] != 1 ? "it needs packed blocks that are contiguous along the sum"
                                                 : NULL;
}

static double cost(const kernel_job *call) { return (product_work(call->problem) + 1) / LANES / 1e3; }

static thin_status launch(const kernel_job *call) {
  const block_product *p = call->problem;
  deal_items(call, (int64_t)p->batch * p->heads * p->layout.lengths[p->side], product_work(p), multiply_line,
             p);
  return THIN_OK;
}

const kernel VECTOR_NAME(block_gemv)[] = {
    {VECTOR_LABEL "_block_gemv", VECTOR_TARGET, DTYPES_FLOAT, refuses, cost, .launch = launch},
    {0},
};
