/* Packed blocks times a few tokens. A vector runs along k, so the blocks stream from memory as they lie. One
 * stream would leave the memory idle at every page, so a line is read at STREAMS places at once. */
#include "block/cpu/lines.h"

enum { STREAMS = 4 };

/* A block from each stream, and its share of the token. */
typedef struct {
  const char *weights[STREAMS];
  vec x[STREAMS][MAX_BLOCK / LANES];
  int64_t pitch;
} block_batch;

ALWAYS_INLINE void add_blocks(vec *acc, const block_batch *batch, int streams, int block, thin_dtype dtype) {
  const int64_t bytes = dtype == THIN_F32 ? 4 : 2;
  for (int i = 0; i < block; i++) {
    vec parts[STREAMS] = {acc[i]};
    UNROLL for (int k = 0; k < block; k += LANES) {
      UNROLL for (int at = 0; at < streams; at++) {
        const char *row = batch->weights[at] + i * batch->pitch * bytes;
        parts[at] = vec_fma(vec_load_as(row, dtype, k), batch->x[at][k / LANES], parts[at]);
      }
    }
    UNROLL for (int at = 1; at < streams; at++) parts[0] += parts[at];
    acc[i] = parts[0];
  }
}

ALWAYS_INLINE void add_blocks_of(vec *acc, const block_batch *batch, int streams, int block,
                                 thin_dtype dtype) {
  if (streams < STREAMS) {
    add_blocks(acc, batch, 1, block, dtype);
  } else if (block == 16) {
    add_blocks(acc, batch, STREAMS, 16, dtype);
  } else if (block == 32) {
    add_blocks(acc, batch, STREAMS, 32, dtype);
  } else {
    add_blocks(acc, batch, STREAMS, block, dtype);
  }
}

static void multiply_token(const block_product *p, int batch, int head, const line_work *line, int64_t j) {
  const thin_tensor *own = &p->own, *other = &p->other;
  const int block = p->layout.block, bytes = dtype_bytes(own->dtype), length = line->count / STREAMS;
  vec acc[MAX_BLOCK];
  memset(acc, 0, (size_t)block * sizeof acc[0]);
  block_batch blocks;
  blocks.pitch = own->strides[2];
  for (int turn = 0; turn < length + line->count % STREAMS; turn++) {
    const int streams = turn < length ? STREAMS : 1;
    for (int stream = 0; stream < streams; stream++) {
      const layout_entry entry = line->entries[turn + (turn < length ? stream : STREAMS - 1) * length];
      for (int64_t at = 0, k = (int64_t)entry.index * block; at < block / LANES; at++, k += LANES) {
        blocks.x[stream][at] =
            vec_load_strided(other->data, other->dtype, offset_in(other, batch, head, j, k),
                             other->strides[3], other->shape[3] - k);
      }
      blocks.weights[stream] =
          (const char *)own->data + bytes * offset_in(own, batch, line->slot_base + entry.slot, 0, 0);
    }
    switch (own->dtype) {
      case THIN_F16: add_blocks_of(acc, &blocks, streams, block, THIN_F16); break;
      case THIN_BF16: add_blocks_of(acc, &blocks, streams, block, THIN_BF16); break;
      default: add_blocks_of(acc, &blocks, streams, block, THIN_F32); break;
    }
  }
  for (int i = 0; i < block; i += LANES) {
    vec totals = {0};
    for (int at = 0; at < LANES * LANES; at++) totals[at / LANES] += acc[i + at / LANES][at % LANES];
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

/* Vectors of multiply-adds in a microsecond. */
COST_TERMS block_gemv_rate = 1e3;

static double cost(const kernel_job *call) {
  return (product_work(call->problem) + 1) / LANES / block_gemv_rate;
}

static thin_status launch(const kernel_job *call) {
  const block_product *p = call->problem;
  cpu_deal_items(call->context, (int64_t)p->batch * p->heads * p->layout.lengths[p->side], product_work(p),
                 multiply_line, p);
  return THIN_OK;
}

const kernel VECTOR_NAME(block_gemv)[] = {
    {VECTOR_LABEL "_block_gemv", VECTOR_TARGET, DTYPES_FLOAT, refuses, cost, .launch = launch},
    {0},
};
