/* Combining the experts' results on the CPU. A vector runs along a token's columns. */
#include "core/kernel.h"
#include "cpu/cpu.h"
#include "cpu/vector.h"
#include "routing/format/problems.h"

enum { VECTORS = 8, WIDTH = VECTORS * LANES };

static void combine_columns(const combine_problem *p, int64_t token, int64_t first) {
  const thin_tensor *rows = &p->rows, *y = &p->y;
  const int64_t count = smaller(WIDTH, y->shape[1] - first);
  vec totals[VECTORS] = {0};
  for (int64_t choice = 0; choice < p->places.shape[1]; choice++) {
    const int64_t place = load_index(p->places.data, THIN_I32, matrix_offset(&p->places, token, choice));
    if (place < 0 || place >= rows->shape[0]) continue;
    const vec weight =
        vec_splat(load_float(p->weights.data, p->weights.dtype, matrix_offset(&p->weights, token, choice)));
    for (int64_t at = 0; at < count; at += LANES) {
      const vec values = vec_load_strided(rows->data, rows->dtype, matrix_offset(rows, place, first + at),
                                          rows->strides[1], count - at);
      totals[at / LANES] = vec_fma(weight, values, totals[at / LANES]);
    }
  }
  for (int64_t at = 0; at < count; at += LANES)
    vec_store_strided(y->data, y->dtype, matrix_offset(y, token, first + at), y->strides[1], count - at,
                      totals[at / LANES]);
}

static void combine_tokens(int64_t begin, int64_t end, void *argument) {
  const combine_problem *p = argument;
  for (int64_t token = begin; token < end; token++) {
    for (int64_t first = 0; first < p->y.shape[1]; first += WIDTH) combine_columns(p, token, first);
  }
}

static thin_status launch(const kernel_job *job) {
  combine_problem p = *(const combine_problem *)job->problem;
  cpu_parallel_for(job->context, p.y.shape[0], 4 * (double)p.y.shape[0] * (double)p.y.shape[1],
                   combine_tokens, &p);
  return THIN_OK;
}

const kernel VECTOR_NAME(routing_combine)[] = {
    {VECTOR_LABEL "_combine_tokens", VECTOR_TARGET, DTYPES_FLOAT, .launch = launch},
    {0},
};
