/* Block-sparse products for many j. `other` is first widened into panels of [k][width], so that a vector runs
 * along j and every direction of `own` is only a matter of which element to broadcast. */
#include "block/cpu/lines.h"

enum {
  VECTORS = VECTOR_REGISTERS / 8,
  WIDTH = VECTORS * LANES,
  MAX_TILE_ROWS = 8,
  SLICE = 128,
  OWN_AHEAD = 1024
};

typedef struct {
  const block_product *p;
  float *panels;
  int64_t width, tiles, depth;
} gemm_job;

static gemm_job describe(const kernel_job *call) {
  const block_product *p = call->problem;
  int64_t width = p->is_sampled ? smaller(p->layout.block, WIDTH) : WIDTH;
  return (gemm_job){p, call->workspace, width, divide_up(p->other.shape[2], width),
                    round_up(p->other.shape[3], p->is_sampled ? 16 : p->layout.block)};
}

static float *panel_of(const gemm_job *job, int64_t plane, int64_t tile) {
  return job->panels + (plane * job->tiles + tile) * job->depth * job->width;
}

/* An item is LANES of k in one panel. */
static void widen_other(int64_t begin, int64_t end, void *argument) {
  const gemm_job *job = argument;
  const thin_tensor *from = &job->p->other;
  for (int64_t item = begin; item < end; item++) {
    const int64_t panel = item * LANES / job->depth, k = item * LANES % job->depth,
                  plane = panel / job->tiles;
    const int64_t first_j = panel % job->tiles * job->width, j_left = from->shape[2] - first_j,
                  k_left = from->shape[3] - k;
    const int64_t start = offset_in(from, plane / job->p->heads, plane % job->p->heads, first_j, k);
    float *to = job->panels + item * LANES * job->width;
    for (int64_t j = 0; j < job->width; j += LANES) {
      vec square[LANES];
      if (from->strides[2] == 1) {
        for (int at = 0; at < LANES; at++) {
          square[at] = vec_load_strided(from->data, from->dtype, start + at * from->strides[3] + j, 1,
                                        at < k_left ? j_left - j : 0);
        }
      } else {
        for (int at = 0; at < LANES; at++) {
          square[at] = vec_load_strided(from->data, from->dtype, start + (j + at) * from->strides[2],
                                        from->strides[3], j + at < j_left ? k_left : 0);
        }
        vec_transpose(square);
      }
      UNROLL for (int at = 0; at < LANES; at++) vec_store(to + at * job->width + j, square[at]);
    }
  }
}

/* A block of i by up to SLICE of k, in fp32. */
typedef struct {
  const float *data;
  int64_t i_stride, k_stride, depth;
} own_slice;

static own_slice widen_own(const block_product *p, int64_t start, int64_t depth, float *scratch) {
  const thin_tensor *own = &p->own;
  if (own->dtype == THIN_F32)
    return (own_slice){(const float *)own->data + start, own->strides[2], own->strides[3], depth};
  const bool along_i = own->strides[2] == 1;
  const int64_t runs = along_i ? depth : p->layout.block, length = along_i ? p->layout.block : depth;
  const int64_t pitch = round_up(length, LANES), between = own->strides[along_i ? 3 : 2],
                step = own->strides[along_i ? 2 : 3];
  for (int64_t run = 0; run < runs; run++) {
    for (int64_t at = 0; at < length; at += LANES) {
      vec_store(
          scratch + run * pitch + at,
          vec_load_strided(own->data, own->dtype, start + run * between + at * step, step, length - at));
    }
  }
  return (own_slice){scratch, along_i ? 1 : pitch, along_i ? pitch : 1, depth};
}

/* Adds a slice's products to the accumulators, and meanwhile fetches as much of a panel at `next`. */
ALWAYS_INLINE void multiply_slice(vec (*block_acc)[VECTORS], int block, own_slice own, const vec *panel,
                                  const char *next, int vectors) {
  const int rows = vectors == VECTORS ? MAX_TILE_ROWS / 2 : MAX_TILE_ROWS;
  const size_t share = sizeof(vec) * (size_t)(vectors * rows) / (size_t)block;
  for (int i = 0; i < block; i += rows) {
    vec acc[MAX_TILE_ROWS][VECTORS];
    UNROLL for (int at = 0; at < rows * vectors; at++) acc[at / vectors][at % vectors] =
        block_acc[i + at / vectors][at % vectors];
    const float *column = own.data + i * own.i_stride, *ahead = column + OWN_AHEAD;
    for (const vec *x = panel; x < panel + own.depth * vectors;
         x += vectors, column += own.k_stride, next += share) {
      __builtin_prefetch(next);
      __builtin_prefetch(ahead);
      ahead += rows;
      UNROLL for (int row = 0; row < rows; row++) {
        vec weight = vec_splat(column[row * own.i_stride]);
        UNROLL for (int v = 0; v < vectors; v++) acc[row][v] = vec_fma(weight, x[v], acc[row][v]);
      }
    }
    UNROLL for (int at = 0; at < rows * vectors; at++) block_acc[i + at / vectors][at % vectors] =
        acc[at / vectors][at % vectors];
  }
}

/* Adds the products over `depth` of k, from element `start` of `own`. */
static void multiply(const gemm_job *job, vec (*acc)[VECTORS], int64_t start, const float *panel,
                     int64_t depth, const float *next_panel) {
  const block_product *p = job->p;
  float scratch[MAX_BLOCK * SLICE];
  for (int64_t k = 0; k < depth; k += SLICE, panel += SLICE * job->width) {
    own_slice own = widen_own(p, start + k * p->own.strides[3], smaller(SLICE, depth - k), scratch);
    const char *next = (const char *)(k + SLICE < depth ? panel + SLICE * job->width : next_panel);
    if (VECTORS == 2 || job->width == WIDTH) {
      multiply_slice(acc, p->layout.block, own, (const vec *)panel, next, VECTORS);
    } else if (job->width == WIDTH / 2) {
      multiply_slice(acc, p->layout.block, own, (const vec *)panel, next, 2);
    } else {
      multiply_slice(acc, p->layout.block, own, (const vec *)panel, next, 1);
    }
  }
}

static void store_tile(const gemm_job *job, vec (*acc)[VECTORS], int batch, int plane, int64_t first_i,
                       int64_t first_j) {
  const block_product *p = job->p;
  const thin_tensor *out = &p->out;
  const int64_t width = smaller(job->width, out->shape[3] - first_j);
  if (out->strides[3] == 1 && !p->bias.data) {
    for (int64_t i = 0; i < smaller(p->layout.block, out->shape[2] - first_i); i++) {
      for (int64_t j = 0; j < width; j += LANES) {
        vec_store_strided(out->data, out->dtype, offset_in(out, batch, plane, first_i + i, first_j + j), 1,
                          width - j, vec_activate(acc[i][j / LANES], p->activation));
      }
    }
    return;
  }
  for (int64_t j = 0; j < width; j += LANES) {
    for (int i = 0; i < p->layout.block; i += LANES) {
      vec square[LANES];
      UNROLL for (int at = 0; at < LANES; at++) square[at] = acc[i + at][j / LANES];
      vec_transpose(square);
      for (int64_t at = 0; at < smaller(LANES, width - j); at++)
        finish_along_i(p, batch, plane, first_i + i, first_j + j + at, square[at]);
    }
  }
}

/* An item is one line for one panel. */
static void multiply_listed(const void *argument, int64_t item) {
  const gemm_job *job = argument;
  const block_product *p = job->p;
  const int lines = p->layout.lengths[p->side], block = p->layout.block;
  const int plane = (int)(item / lines / job->tiles), batch = plane / p->heads, head = plane % p->heads;
  const int64_t tile = item / lines % job->tiles, block_floats = block * job->width;
  const line_work line = layout_work(&p->layout, p->side, batch, head, (int)(item % lines));
  const float *panel = panel_of(job, plane, tile);
  vec acc[MAX_BLOCK][VECTORS];
  memset(acc, 0, (size_t)block * sizeof acc[0]);
  for (int at = 0; at < line.count; at++) {
    const layout_entry entry = line.entries[at], next = line.entries[smaller(at + 1, line.count - 1)];
    multiply(job, acc, offset_in(&p->own, batch, line.slot_base + entry.slot, 0, 0),
             panel + entry.index * block_floats, block, panel + next.index * block_floats);
  }
  store_tile(job, acc, batch, head, (int64_t)line.index * block, tile * job->width);
}

/* An item is one line. */
static void multiply_sampled(const void *argument, int64_t item) {
  const gemm_job *job = argument;
  const block_product *p = job->p;
  const int lines = p->layout.lengths[BY_ROW], block = p->layout.block;
  const int plane = (int)(item / lines), batch = plane / p->heads, head = plane % p->heads;
  const line_work line = layout_work(&p->layout, BY_ROW, batch, head, (int)(item % lines));
  vec acc[MAX_BLOCK][VECTORS];
  for (const layout_entry *entry = line.entries; entry < line.entries + line.count; entry++) {
    for (int64_t j = 0; j < block; j += job->width) {
      const float *panel = panel_of(job, plane, (entry->index * block + j) / job->width);
      memset(acc, 0, (size_t)block * sizeof acc[0]);
      multiply(job, acc, offset_in(&p->own, batch, head, (int64_t)line.index * block, 0), panel,
               p->other.shape[3], panel);
      store_tile(job, acc, batch, line.slot_base + entry->slot, 0, j);
    }
  }
}

static int64_t panel_floats(const gemm_job *job) {
  return (int64_t)job->p->batch * job->p->heads * job->tiles * job->depth * job->width;
}

static const char *refuses(const kernel_job *call) {
  const gemm_job job = describe(call);
  double floats = (double)job.p->batch * job.p->heads * (double)(job.tiles * job.width) * (double)job.depth;
  return floats > 0x1p56 ? "its workspace would fit in no memory" : NULL;
}

static size_t workspace(const kernel_job *call) {
  const gemm_job job = describe(call);
  return (size_t)panel_floats(&job) * sizeof(float);
}

/* Vectors of multiply-adds in a microsecond. */
COST_TERMS block_gemm_rate = 5e3;

static double cost(const kernel_job *call) {
  const gemm_job job = describe(call);
  return (product_work(job.p) + 1) * (double)(job.tiles * job.width) / (double)job.p->other.shape[2] / LANES /
         block_gemm_rate;
}

static thin_status launch(const kernel_job *call) {
  gemm_job job = describe(call);
  const block_product *p = job.p;
  const int64_t floats = panel_floats(&job),
                lines = (int64_t)p->batch * p->heads * p->layout.lengths[p->side];
  cpu_parallel_for(call->context, floats / job.width / LANES, (double)floats, widen_other, &job);
  if (p->is_sampled) zero_spare_slots(&p->layout, &p->out, p->heads);
  cpu_deal_items(call->context, p->is_sampled ? lines : lines * job.tiles, product_work(p),
                 p->is_sampled ? multiply_sampled : multiply_listed, &job);
  return THIN_OK;
}

const kernel VECTOR_NAME(block_gemm)[] = {
    {VECTOR_LABEL "_block_gemm", VECTOR_TARGET, DTYPES_FLOAT, refuses, cost, workspace, .launch = launch},
    {0},
};
