/* thin_select: check, choose, launch; and its kernel for the CPU. */
#include <math.h>

#include "core/status.h"
#include "core/tensor.h"
#include "gather/format/ranking.h"
#include "gather/gather.h"

thin_status gather_read_selection(const thin_selection *selection, neuron_list *list) {
  thin_selection given;
  if (!selection) return FAIL(THIN_INVALID, "selection is null");
  TRY(READ_STRUCT(&given, selection));
  TRY(check_tensor(given.indices, "indices", 1, DTYPES_INDEX));
  *list = (neuron_list){.indices = *given.indices, .length = given.indices->shape[0]};
  if (!given.count) return THIN_OK;
  TRY(check_tensor(given.count, "count", 1, DTYPES_INDEX));
  list->count = *given.count;
  return check_vector(given.count, "count", given.count->dtype, 1);
}

/* Returns how many pass. The others get a key of zero. */
static int64_t fill_keys(const select_problem *p, uint32_t *keys) {
  int64_t passing = 0;
  for (int64_t neuron = 0; neuron < p->scores.shape[1]; neuron++) {
    int64_t key = 0;
    for (int64_t token = 0; token < p->scores.shape[0]; token++) {
      key = larger(key, score_key(matrix_at(&p->scores, token, neuron), p->is_signed));
    }
    keys[neuron] = key >= p->least_key ? (uint32_t)key : 0;
    passing += keys[neuron] != 0;
  }
  return passing;
}

/* The `*wanted`-th highest key. Leaves in `*wanted` how many of those equal to it are among the highest. */
static uint32_t find_cut(const uint32_t *keys, int64_t neurons, int64_t *wanted) {
  uint64_t prefix = 0;
  for (int shift = KEY_BITS - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
    int64_t histogram[DIGIT_VALUES] = {0};
    for (int64_t neuron = 0; neuron < neurons; neuron++) {
      uint32_t head = keys[neuron] >> shift;
      if (head >> DIGIT_BITS == prefix) histogram[head % DIGIT_VALUES]++;
    }
    unsigned digit = DIGIT_VALUES - 1;
    while (digit > 0 && histogram[digit] < *wanted) *wanted -= histogram[digit--];
    prefix = prefix << DIGIT_BITS | digit;
  }
  return (uint32_t)prefix;
}

static thin_status select_on_cpu(const kernel_job *job) {
  const select_problem *p = job->problem;
  const thin_tensor *indices = &p->list.indices;
  uint32_t *keys = job->workspace, cut = 0;
  int64_t neurons = p->scores.shape[1], ties = 0, count = 0;
  if (fill_keys(p, keys) > p->list.length) {
    ties = p->list.length;
    cut = find_cut(keys, neurons, &ties);
  }
  for (int64_t neuron = 0; neuron < neurons; neuron++) {
    if (keys[neuron] < cut || (keys[neuron] == cut && ties-- <= 0)) continue;
    store_index(indices->data, indices->dtype, count++ * indices->strides[0], neuron);
  }
  if (p->list.count.rank) store_index(p->list.count.data, p->list.count.dtype, 0, count);
  while (count < p->list.length)
    store_index(indices->data, indices->dtype, count++ * indices->strides[0], -1);
  return THIN_OK;
}

static size_t key_bytes(const kernel_job *job) {
  return (size_t)((const select_problem *)job->problem)->scores.shape[1] * sizeof(uint32_t);
}

static const kernel on_cpu[] = {
    {"plain_select", TARGET_PLAIN, DTYPES_FLOAT, .workspace = key_bytes, .launch = select_on_cpu},
    {0},
};

extern const kernel gather_gpu_select[];
static const kernel *const files[] = {gather_gpu_select, on_cpu, NULL};
const kernel_table gather_select_table = {"select", files};

static thin_status check_outputs(const neuron_list *list, const thin_tensor *scores) {
  TRY(check_writable(&list->indices, "indices"));
  TRY(check_apart(&list->indices, "indices", scores, "scores"));
  if (!list->count.rank) return THIN_OK;
  TRY(check_apart(&list->count, "count", scores, "scores"));
  return check_apart(&list->count, "count", &list->indices, "indices");
}

thin_status thin_select(const thin_context *context, const thin_tensor *scores,
                        const thin_selection *selection, const thin_select_options *options,
                        const thin_call *call) {
  TRY(check_context(context));
  thin_select_options settings;
  TRY_READ_RESERVING(&settings, options);
  TRY(check_tensor(scores, "scores", 2, DTYPES_FLOAT));
  select_problem p = {.scores = *scores, .is_signed = settings.is_signed != 0, .least_key = 1};
  TRY(gather_read_selection(selection, &p.list));
  TRY(check_outputs(&p.list, scores));
  if (settings.threshold) {
    if (isnan(*settings.threshold)) return FAIL(THIN_INVALID, "threshold is NaN");
    p.least_key = score_key(*settings.threshold, true) + 1;
  }
  return dispatch(&gather_select_table, context, scores->dtype, &p, call);
}
