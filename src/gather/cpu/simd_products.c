/* The gathered products on the CPU. Both stages stream several whole rows at once, which keeps enough cache
 * misses in flight, and reuse them for every token while they are in the cache. */
#include "cpu/activation.h"
#include "cpu/cpu.h"
#include "gather/format/ranking.h"
#include "gather/gather.h"

enum {
  DOT_ROWS = 4,
  DOT_TOKENS = VECTOR_REGISTERS / 8,
  BAND_ENTRIES = LANES < 8 ? 8 : LANES, /* of the list, in one item of the projecting stage */
  BAND_TOKENS = 16,
  COMBINE_ROWS = 8,
  TILE_FLOATS = 8192, /* floats that an item of the combining stage adds into, which L1 holds */
  LEAST_SEGMENT = 512,
  MOST_SHARES = 32,
  LEAST_SHARE = 128,
  PREFETCH_BYTES = 512,
};

typedef struct {
  gather_problem p;
  int64_t count;
  int64_t pitch;  /* `hidden`, in whole vectors */
  float *scratch; /* x, widened; then each share's accumulators, [shares][tokens][pitch] */
  int64_t shares, segment;
} cpu_job;

/* Columns that whole-vector loads can cover. */
static int64_t contiguous_columns(const thin_tensor *weight) {
  return weight->strides[1] == 1 ? weight->shape[1] / LANES * LANES : 0;
}

static vec load_row_part(const thin_tensor *matrix, int64_t row, int64_t column) {
  return vec_load_strided(matrix->data, matrix->dtype, matrix_offset(matrix, row, column), matrix->strides[1],
                          matrix->shape[1] - column);
}

ALWAYS_INLINE const char *row_start(const thin_tensor *weight, thin_dtype dtype, int64_t row) {
  return (const char *)weight->data + row * weight->strides[0] * (dtype == THIN_F32 ? 4 : 2);
}

ALWAYS_INLINE vec stream_from(const char *row, thin_dtype dtype, int64_t column) {
  __builtin_prefetch(row + column * (dtype == THIN_F32 ? 4 : 2) + PREFETCH_BYTES);
  return vec_load_as(row, dtype, column);
}

/* ---- Projecting ---- */

typedef float band_values[BAND_TOKENS][BAND_ENTRIES];

/* Some of a band's entries: their neurons, and their places in the band. */
typedef struct {
  int64_t neurons[BAND_ENTRIES], places[BAND_ENTRIES];
  int64_t size;
} band_rows;

ALWAYS_INLINE void dot_tile(const cpu_job *job, const thin_tensor *weight, const int64_t *neurons,
                            const float *x, float (*dots)[DOT_ROWS], thin_dtype dtype, int tokens) {
  vec acc[DOT_TOKENS][DOT_ROWS] = {0};
  const char *rows[DOT_ROWS];
  UNROLL for (int row = 0; row < DOT_ROWS; row++) rows[row] = row_start(weight, dtype, neurons[row]);
  int64_t column = 0;
  for (int64_t end = contiguous_columns(weight); column < end; column += LANES) {
    UNROLL for (int row = 0; row < DOT_ROWS; row++) {
      vec weights = stream_from(rows[row], dtype, column);
      UNROLL for (int token = 0; token < tokens; token++) {
        acc[token][row] = vec_fma(weights, vec_load(x + token * job->pitch + column), acc[token][row]);
      }
    }
  }
  vec finished[DOT_TOKENS * DOT_ROWS]; /* a copy that may be indexed, so that `acc` stays in registers */
  UNROLL for (int at = 0; at < tokens * DOT_ROWS; at++) finished[at] = acc[at / DOT_ROWS][at % DOT_ROWS];
  for (; column < job->p.hidden; column += LANES) {
    for (int row = 0; row < DOT_ROWS; row++) {
      vec weights = load_row_part(weight, neurons[row], column);
      for (int token = 0; token < tokens; token++) {
        finished[token * DOT_ROWS + row] += weights * vec_load(x + token * job->pitch + column);
      }
    }
  }
  for (int at = 0; at < tokens * DOT_ROWS; at++) {
    float sum = 0;
    UNROLL for (int lane = 0; lane < LANES; lane++) sum += finished[at][lane];
    dots[at / DOT_ROWS][at % DOT_ROWS] = sum;
  }
}

ALWAYS_INLINE void dot_tokens_as(const cpu_job *job, const thin_tensor *weight, const int64_t *neurons,
                                 const float *x, int64_t tokens, float (*dots)[DOT_ROWS], thin_dtype dtype) {
  int64_t token = 0;
  for (; token + DOT_TOKENS <= tokens; token += DOT_TOKENS) {
    dot_tile(job, weight, neurons, x + token * job->pitch, dots + token, dtype, DOT_TOKENS);
  }
  for (; token < tokens; token++)
    dot_tile(job, weight, neurons, x + token * job->pitch, dots + token, dtype, 1);
}

static void dot_rows(const cpu_job *job, const thin_tensor *weight, const thin_tensor *bias,
                     const band_rows *rows, int64_t first_token, int64_t tokens, band_values values) {
  const float *x = job->scratch + first_token * job->pitch;
  for (int64_t first = 0; first < rows->size; first += DOT_ROWS) {
    int64_t neurons[DOT_ROWS];
    float dots[BAND_TOKENS][DOT_ROWS];
    for (int row = 0; row < DOT_ROWS; row++)
      neurons[row] = rows->neurons[smaller(first + row, rows->size - 1)];
    switch (weight->dtype) {
      case THIN_F16: dot_tokens_as(job, weight, neurons, x, tokens, dots, THIN_F16); break;
      case THIN_BF16: dot_tokens_as(job, weight, neurons, x, tokens, dots, THIN_BF16); break;
      default: dot_tokens_as(job, weight, neurons, x, tokens, dots, THIN_F32);
    }
    for (int64_t row = 0; row < DOT_ROWS && first + row < rows->size; row++) {
      for (int64_t token = 0; token < tokens; token++) {
        values[token][rows->places[first + row]] = dots[token][row] + bias_at(bias, neurons[row]);
      }
    }
  }
}

/* Masks the gates, and drops the rows that no token needs. */
static void apply_gates(band_rows *rows, band_values gates, int64_t tokens, float threshold) {
  int64_t kept = 0;
  for (int64_t place = 0; place < rows->size; place++) {
    bool needed = false;
    for (int64_t token = 0; token < tokens; token++) {
      gates[token][place] = masked(gates[token][place], threshold);
      needed |= gates[token][place] != 0;
    }
    rows->neurons[kept] = rows->neurons[place];
    rows->places[kept] = place;
    kept += needed;
  }
  rows->size = kept;
}

static void project_band(const cpu_job *job, int64_t first_entry, int64_t first_token) {
  const project_stage *stage = &job->p.project;
  int64_t tokens = smaller(BAND_TOKENS, job->p.tokens - first_token);
  int64_t in_use = larger(0, smaller(BAND_ENTRIES, job->count - first_entry));
  band_rows rows = {.size = in_use};
  for (int64_t place = 0; place < in_use; place++) {
    rows.neurons[place] = neuron_of(&job->p.list, first_entry + place);
    rows.places[place] = place;
  }
  band_values values = {{0}}, ups = {{0}};
  dot_rows(job, &stage->weight, &stage->bias, &rows, first_token, tokens, values);
  for (int64_t token = 0; token < tokens; token++) {
    for (int place = 0; place < BAND_ENTRIES; place += LANES) {
      vec_store(&values[token][place], vec_activate(vec_load(&values[token][place]), stage->activation));
    }
  }
  if (stage->gate_first) apply_gates(&rows, values, tokens, stage->threshold);
  if (stage->up.rank) dot_rows(job, &stage->up, &stage->up_bias, &rows, first_token, tokens, ups);
  for (int64_t token = 0; token < tokens; token++) {
    for (int64_t place = 0; place < smaller(BAND_ENTRIES, job->p.list.length - first_entry); place++) {
      float value = values[token][place];
      if (stage->up.rank && !(stage->gate_first && value == 0)) value *= ups[token][place];
      matrix_set(&stage->y, first_token + token, first_entry + place, value);
    }
  }
}

static void project(int64_t begin, int64_t end, void *argument) {
  const cpu_job *job = argument;
  for (int64_t band = begin; band < end; band++) {
    for (int64_t token = 0; token < job->p.tokens; token += BAND_TOKENS) {
      project_band(job, band * BAND_ENTRIES, token);
    }
  }
}

static void widen(int64_t begin, int64_t end, void *argument) {
  const cpu_job *job = argument;
  for (int64_t token = begin; token < end; token++) {
    for (int64_t column = 0; column < job->pitch; column += LANES) {
      vec_store(job->scratch + token * job->pitch + column, load_row_part(&job->p.project.x, token, column));
    }
  }
}

/* ---- Combining ----
 *
 * The list is cut into shares by the problem's sizes alone, so any threads give the same bits. */

typedef struct {
  int64_t first_token, tokens, first_column, end_column;
  float *acc; /* of the first token, from column zero */
  int64_t neurons[COMBINE_ROWS];
  float scales[BAND_TOKENS][COMBINE_ROWS];
} combiner;

ALWAYS_INLINE void combine_columns_as(const cpu_job *job, const combiner *b, int64_t end, thin_dtype dtype) {
  const char *rows[COMBINE_ROWS];
  UNROLL for (int row = 0; row < COMBINE_ROWS; row++) {
    rows[row] = row_start(&job->p.combine.weight, dtype, b->neurons[row]);
  }
  const int64_t tokens = b->tokens, pitch = job->pitch;
  float *first_acc = b->acc;
  for (int64_t column = b->first_column; column < end; column += LANES) {
    vec weights[COMBINE_ROWS];
    UNROLL for (int row = 0; row < COMBINE_ROWS; row++) weights[row] = stream_from(rows[row], dtype, column);
    for (int64_t token = 0; token < tokens; token++) {
      float *acc = first_acc + token * pitch + column;
      vec sum = weights[0] * b->scales[token][0];
      UNROLL for (int row = 1; row < COMBINE_ROWS; row++) {
        sum = vec_fma(weights[row], vec_splat(b->scales[token][row]), sum);
      }
      vec_store(acc, vec_load(acc) + sum);
    }
  }
}

static void combine_rows(const cpu_job *job, const combiner *b, int rows) {
  const thin_tensor *weight = &job->p.combine.weight;
  int64_t end = b->first_column;
  if (rows == COMBINE_ROWS) end = larger(end, smaller(b->end_column, contiguous_columns(weight)));
  switch (weight->dtype) {
    case THIN_F16: combine_columns_as(job, b, end, THIN_F16); break;
    case THIN_BF16: combine_columns_as(job, b, end, THIN_BF16); break;
    default: combine_columns_as(job, b, end, THIN_F32);
  }
  for (int64_t column = end; column < b->end_column; column += LANES) {
    for (int row = 0; row < rows; row++) {
      vec weights = load_row_part(weight, b->neurons[row], column);
      for (int64_t token = 0; token < b->tokens; token++) {
        float *acc = b->acc + token * job->pitch + column;
        vec_store(acc, vec_load(acc) + weights * b->scales[token][row]);
      }
    }
  }
}

static void combine_share(const cpu_job *job, combiner *b, int64_t share) {
  const combine_stage *stage = &job->p.combine;
  for (int64_t token = 0; token < b->tokens; token++) {
    memset(b->acc + token * job->pitch + b->first_column, 0,
           (size_t)(b->end_column - b->first_column) * sizeof(float));
  }
  int rows = 0;
  int64_t size = round_up(divide_up(job->count, job->shares), COMBINE_ROWS);
  for (int64_t entry = share * size; entry < smaller((share + 1) * size, job->count); entry++) {
    bool needed = !stage->masks_x;
    for (int64_t token = 0; token < b->tokens; token++) {
      float scale = matrix_at(&stage->x, b->first_token + token, entry);
      b->scales[token][rows] = stage->masks_x ? masked(scale, stage->threshold) : scale;
      needed |= b->scales[token][rows] != 0;
    }
    b->neurons[rows] = neuron_of(&job->p.list, entry);
    rows += needed;
    if (rows < COMBINE_ROWS) continue;
    combine_rows(job, b, rows);
    rows = 0;
  }
  if (rows > 0) combine_rows(job, b, rows);
}

static void combine(int64_t begin, int64_t end, void *argument) {
  const cpu_job *job = argument;
  int64_t segments = divide_up(job->pitch, job->segment);
  for (int64_t item = begin; item < end; item++) {
    int64_t share = item / segments, column = item % segments * job->segment;
    for (int64_t token = 0; token < job->p.tokens; token += BAND_TOKENS) {
      combiner b = {.first_token = token,
                    .tokens = smaller(BAND_TOKENS, job->p.tokens - token),
                    .first_column = column,
                    .end_column = smaller(column + job->segment, job->pitch),
                    .acc = job->scratch + (share * job->p.tokens + token) * job->pitch};
      combine_share(job, &b, share);
    }
  }
}

static void finish(int64_t begin, int64_t end, void *argument) {
  const cpu_job *job = argument;
  const combine_stage *stage = &job->p.combine;
  const thin_tensor *y = &stage->y, *bias = &stage->bias;
  for (int64_t item = begin; item < end; item++) {
    int64_t token = item * LANES / job->pitch, column = item * LANES % job->pitch,
            left = job->p.hidden - column;
    vec sum = {0};
    if (bias->rank)
      sum = vec_load_strided(bias->data, y->dtype, column * bias->strides[0], bias->strides[0], left);
    for (int64_t share = 0; share < job->shares; share++) {
      sum += vec_load(job->scratch + share * job->p.tokens * job->pitch + item * LANES);
    }
    vec_store_strided(y->data, y->dtype, matrix_offset(y, token, column), y->strides[1], left,
                      vec_activate(sum, stage->activation));
  }
}

/* ---- The kernel ---- */

static int64_t shares_for(const gather_problem *p, int64_t entries) {
  return p->combines ? larger(1, smaller(divide_up(entries, LEAST_SHARE), MOST_SHARES / p->tokens)) : 1;
}

static size_t workspace(const kernel_job *call) {
  const gather_problem *p = call->problem;
  int64_t floats = shares_for(p, p->list.length) * p->tokens * round_up(p->hidden, LANES);
  return between_stages_bytes(p) + (size_t)floats * sizeof(float);
}

static thin_status launch(const kernel_job *call) {
  cpu_job job = {.p = problem_with_workspace(call)};
  const gather_problem *p = &job.p;
  job.count = entries_in_use(&p->list);
  job.pitch = round_up(p->hidden, LANES);
  if (call->workspace) job.scratch = (float *)((char *)call->workspace + between_stages_bytes(p));
  double floats = (double)(p->tokens * job.pitch), work = floats * (double)job.count / 4;
  if (p->projects) {
    cpu_parallel_for(call->context, p->tokens, floats, widen, &job);
    cpu_parallel_for(call->context, divide_up(p->list.length, BAND_ENTRIES), work, project, &job);
  }
  if (!p->combines) return THIN_OK;
  job.shares = shares_for(p, job.count);
  int64_t segments = divide_up(job.pitch, larger(LEAST_SEGMENT, TILE_FLOATS / p->tokens));
  job.segment = round_up(divide_up(job.pitch, segments), LANES);
  cpu_parallel_for(call->context, job.shares * divide_up(job.pitch, job.segment), work, combine, &job);
  cpu_parallel_for(call->context, p->tokens * job.pitch / LANES, floats * (double)job.shares / 4, finish,
                   &job);
  return THIN_OK;
}

static double cost(const kernel_job *call) {
  const gather_problem *p = call->problem;
  return (double)p->tokens * (double)p->list.length * (double)p->hidden / LANES / CPU_CYCLES_PER_US;
}

const kernel VECTOR_NAME(gather_products)[] = {
    {VECTOR_LABEL "_gather", VECTOR_TARGET, DTYPES_FLOAT, .cost = cost, .workspace = workspace,
     .launch = launch},
    {0},
};
