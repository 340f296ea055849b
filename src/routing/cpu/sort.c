/* Sorting tokens on the CPU: a counting sort on one thread, and then the copies on all. */
#include "core/weights.h"
#include "cpu/cpu.h"
#include "routing/format/problems.h"
#include "routing/routing.h"

static int bin_of(const sort_problem *p, int choice) {
  return bin_of_id(p, load_index(p->ids.data, p->ids.dtype, choice_offset(p, &p->ids, choice)));
}

static int32_t *place_of(const sort_problem *p, int choice) {
  return (int32_t *)p->to.places.data + choice_offset(p, &p->to.places, choice);
}

static void copy_row(const thin_tensor *from, int64_t row, const thin_tensor *to, int64_t place,
                     int64_t bytes) {
  const int64_t columns = from->shape[1], run = from->strides[1] == 1 && to->strides[1] == 1 ? columns : 1;
  for (int64_t at = 0; at < columns; at += run) {
    memcpy((char *)to->data + matrix_offset(to, place, at) * bytes,
           (const char *)from->data + matrix_offset(from, row, at) * bytes, (size_t)(run * bytes));
  }
}

static void copy_choices(int64_t begin, int64_t end, void *argument) {
  const sort_problem *p = argument;
  for (int choice = (int)begin; choice < end; choice++) {
    const int64_t token = choice / p->k, place = *place_of(p, choice);
    copy_row(&p->x, token, &p->to.rows, place, p->element_bytes);
    if (p->x_scale.data) {
      store_float(p->to.scale.data, THIN_F32, place * p->to.scale.strides[0],
                  load_float(p->x_scale.data, THIN_F32, token * p->x_scale.strides[0]));
    }
    if (bin_of(p, choice) == p->experts) *place_of(p, choice) = -1;
  }
}

static thin_status launch(const kernel_job *job) {
  sort_problem p = *(const sort_problem *)job->problem;
  int next[MAX_EXPERTS + 2] = {0}; /* each bin's next place */
  for (int choice = 0; choice < p.choices; choice++) next[bin_of(&p, choice) + 1]++;
  for (int expert = 0; expert < p.experts; expert++) {
    next[expert + 1] += next[expert];
    store_index(p.to.offsets.data, THIN_I32, expert * p.to.offsets.strides[0], next[expert + 1]);
  }
  for (int choice = 0; choice < p.choices; choice++) *place_of(&p, choice) = next[bin_of(&p, choice)]++;
  cpu_parallel_for(job->context, p.choices, (double)p.choices * (double)p.x.shape[1] / 8, copy_choices, &p);
  return THIN_OK;
}

const kernel routing_cpu_sort[] = {
    {"plain_sort_tokens", TARGET_PLAIN, DTYPES_FLOAT | DTYPES_8_BIT, .launch = launch},
    {0},
};
