/* What the files of the activation-sparsity family share on the host.
 *
 * Every product is one or both of two stages over weights that hold a row for each neuron. `project` takes
 * the dot product of x with chosen rows. `combine` adds up chosen rows, scaled by x. An MLP does both. */
#pragma once

#include "core/dtype.h"
#include "core/kernel.h"
#include "core/view.h"

extern const kernel_table gather_products_table, gather_select_table;

/* Here and below, a tensor that is absent has rank zero. Without indices, entry i is neuron i. */
typedef struct {
  thin_tensor indices, count;
  int64_t length; /* entries, in use or not */
} neuron_list;

typedef struct {
  thin_tensor x, y; /* [tokens, hidden] and [tokens, length] */
  thin_tensor weight, bias;
  thin_tensor up, up_bias; /* a second product, by which the activated first is multiplied */
  thin_activation activation;
  bool gate_first; /* `up` is read only where the activation passes the threshold */
  float threshold;
} project_stage;

typedef struct {
  thin_tensor x, y; /* [tokens, length] and [tokens, hidden] */
  thin_tensor weight, bias;
  thin_activation activation;
  bool masks_x; /* by the threshold; there are then no indices */
  float threshold;
} combine_stage;

/* With both stages, the first's y and the second's x are one matrix, which has no memory yet. */
typedef struct {
  thin_dtype dtype;
  int64_t tokens, neurons, hidden;
  neuron_list list;
  bool projects, combines;
  project_stage project;
  combine_stage combine;
} gather_problem;

typedef struct {
  thin_tensor scores;
  neuron_list list;
  bool is_signed;
  uint32_t least_key; /* that passes (ranking.h) */
} select_problem;

/* That a caller's selection is well formed. Its values are not looked at. */
thin_status gather_read_selection(const thin_selection *selection, neuron_list *list);

/* An MLP keeps the matrix between its stages at the start of the workspace, with aligned rows. */
static inline int64_t between_stages_pitch(const gather_problem *p) { return round_up(p->list.length, 64); }

static inline size_t between_stages_bytes(const gather_problem *p) {
  int64_t elements = p->projects && p->combines ? p->tokens * between_stages_pitch(p) : 0;
  return (size_t)round_up(elements * dtype_bytes(p->dtype), WORKSPACE_ALIGNMENT);
}

static inline gather_problem problem_with_workspace(const kernel_job *job) {
  gather_problem p = *(const gather_problem *)job->problem;
  if (p.projects && p.combines) {
    p.project.y = thin_matrix(job->workspace, p.dtype, p.tokens, p.list.length);
    p.project.y.strides[0] = between_stages_pitch(&p);
    p.combine.x = p.project.y;
  }
  return p;
}

/* ---- For lists and tensors in host memory ---- */

static inline int64_t entries_in_use(const neuron_list *list) {
  return list->count.rank ? load_index(list->count.data, list->count.dtype, 0) : list->length;
}

static inline int64_t neuron_of(const neuron_list *list, int64_t entry) {
  const thin_tensor *indices = &list->indices;
  return indices->rank ? load_index(indices->data, indices->dtype, entry * indices->strides[0]) : entry;
}

static inline float matrix_at(const thin_tensor *matrix, int64_t row, int64_t column) {
  return load_float(matrix->data, matrix->dtype, matrix_offset(matrix, row, column));
}

static inline void matrix_set(const thin_tensor *matrix, int64_t row, int64_t column, float value) {
  store_float(matrix->data, matrix->dtype, matrix_offset(matrix, row, column), value);
}

static inline float bias_at(const thin_tensor *bias, int64_t at) {
  return bias->rank ? load_float(bias->data, bias->dtype, at * bias->strides[0]) : 0;
}
