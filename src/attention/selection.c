#include "attention/selection.h"

#include "core/dtype.h"
#include "core/status.h"

/* What the planes at hand may take, unless one alone takes more. */
enum { PLANES_BYTES = 256 << 20, OPERANDS = 4 };

typedef struct {
  uintptr_t start;
  size_t used;
} arena;

static void *take(arena *from, int64_t count, size_t item_bytes) {
  const uintptr_t start = from->start + from->used;
  from->used += (size_t)round_up(count * (int64_t)item_bytes, WORKSPACE_ALIGNMENT);
  return (void *)start;
}

/* A contiguous tensor with the batch, heads and size of another. */
static thin_tensor take_like(arena *from, const thin_tensor *like, int64_t tokens, thin_dtype dtype) {
  const int64_t batch = like->shape[0], heads = like->shape[1], size = like->shape[3];
  return (thin_tensor){take(from, batch * heads * tokens * size, (size_t)dtype_bytes(dtype)),
                       dtype,
                       4,
                       {batch, heads, tokens, size},
                       {heads * tokens * size, tokens * size, size, 1}};
}

static bool is_fill(const selection_problem *s) { return s->attention.o.data; }

static thin_tensor *operand(selection_problem *s, int which) {
  return (thin_tensor *[OPERANDS]){&s->attention.q, &s->attention.k, &s->attention.v, &s->attention.o}[which];
}

static void place_planes(selection_problem *s, arena *from, int64_t planes) {
  const int64_t rows = block_rows(s), columns = block_columns(s), probes = s->probes,
                size = s->attention.size;
  s->planes = (int32_t)planes;
  s->ranks = take(from, planes * rows * columns, sizeof(float));
  s->counts = take(from, planes * rows, sizeof(row_count));
  if (!probes) return;
  s->spans = take(from, planes, sizeof(query_span));
  s->weights = take(from, planes * probes * columns, sizeof(block_weight));
  s->partials = (thin_tensor){take(from, planes * probes * columns * size, sizeof(uint16_t)),
                              THIN_BF16,
                              4,
                              {planes, columns, probes, size},
                              {probes * columns * size, size, columns * size, 1}};
  s->squares = take(from, planes * (LEVELS + 1) * probes * slices_of(s), sizeof(float));
  s->estimates = take(from, planes * LEVELS, sizeof(level_estimate));
}

/* Gives the bytes that are taken. */
static size_t place_in_workspace(const kernel_job *job, selection_problem *s) {
  const selection_kernels *kernels = job->config;
  const attention_problem *p = &s->attention;
  arena all = {(uintptr_t)job->workspace, 0}, one = {0};
  *s = *(const selection_problem *)job->problem;
  const bool fills = is_fill(s);
  for (int which = 0; which < OPERANDS && kernels->takes; which++) {
    thin_tensor *tensor = operand(s, which);
    if (tensor->data && !kernels->takes(tensor))
      *tensor = take_like(&all, tensor, tensor->shape[2], tensor->dtype);
  }
  if (s->is_filled) {
    s->mean_v = take_like(&all, &p->k, block_columns(s), fills ? p->q.dtype : THIN_BF16);
    s->log_counts = take(&all, p->batch * round_up(block_columns(s), COUNTS_PITCH), sizeof(float));
  }
  if (fills) {
    s->mean_k = take_like(&all, &p->k, block_columns(s), p->q.dtype);
    return all.used;
  }
  s->mean_q = take_like(&all, &p->q, block_rows(s), p->q.dtype);
  place_planes(s, &one, 1);
  place_planes(s, &all, smaller((int64_t)p->batch * p->heads, larger(PLANES_BYTES / (int64_t)one.used, 1)));
  return all.used;
}

size_t selection_workspace(const kernel_job *job) {
  selection_problem s;
  return place_in_workspace(job, &s);
}

static thin_status select_in_planes(const kernel_job *job, selection_problem *s) {
  const selection_kernels *kernels = job->config;
  s->step = FIND_SPANS;
  if (s->probes) TRY(kernels->run_step(job, s));
  TRY(kernels->attend_samples(job, s, false));
  if (s->probes) TRY(kernels->attend_samples(job, s, true));
  for (s->step = RANK_ROWS; s->step <= REPORT_HEADS; s->step++) {
    if (s->probes || (s->step != MEASURE_PROBES && s->step != SUM_LEVELS)) TRY(kernels->run_step(job, s));
  }
  return THIN_OK;
}

thin_status launch_selection(const kernel_job *job) {
  const selection_kernels *kernels = job->config;
  selection_problem given = *(const selection_problem *)job->problem, s;
  const attention_problem *p = &s.attention;
  place_in_workspace(job, &s);
  for (int which = 0; which < OPERANDS; which++) {
    if (operand(&s, which)->data != operand(&given, which)->data)
      TRY(kernels->copy(job, operand(&given, which), operand(&s, which)));
  }
  const int block = p->layout.block, planes = p->batch * p->heads;
  if (s.is_filled) TRY(kernels->pool(job, &(pooling){p->v, s.mean_v, p->key_mask, s.log_counts, block}));
  if (is_fill(&s)) {
    TRY(kernels->pool(job, &(pooling){p->k, s.mean_k, p->key_mask, NULL, block}));
    TRY(kernels->fill(job, &s));
    return p->o.data == given.attention.o.data ? THIN_OK : kernels->copy(job, &p->o, &given.attention.o);
  }
  TRY(kernels->pool(job, &(pooling){p->q, s.mean_q, s.query_mask, NULL, block}));
  for (; s.first_plane < planes; s.first_plane += s.planes) {
    s.planes = (int32_t)smaller(s.planes, planes - s.first_plane);
    TRY(select_in_planes(job, &s));
  }
  return THIN_OK;
}
