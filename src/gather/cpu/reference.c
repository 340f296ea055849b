/* The gathered products in the plainest C: what the tuned kernels compute. It runs only when forced. */
#include "cpu/activation.h"
#include "gather/format/ranking.h"
#include "gather/gather.h"

static double dot(const thin_tensor *x, int64_t token, const thin_tensor *weight, const thin_tensor *bias,
                  int64_t neuron) {
  double sum = bias_at(bias, neuron);
  for (int64_t column = 0; column < x->shape[1]; column++) {
    sum += (double)matrix_at(x, token, column) * matrix_at(weight, neuron, column);
  }
  return sum;
}

static float projected(const gather_problem *p, int64_t token, int64_t entry) {
  const project_stage *stage = &p->project;
  if (entry >= entries_in_use(&p->list)) return 0;
  int64_t neuron = neuron_of(&p->list, entry);
  float value =
      activate((float)dot(&stage->x, token, &stage->weight, &stage->bias, neuron), stage->activation);
  if (stage->gate_first && masked(value, stage->threshold) == 0) return 0;
  return stage->up.rank ? value * (float)dot(&stage->x, token, &stage->up, &stage->up_bias, neuron) : value;
}

static float combined(const gather_problem *p, int64_t token, int64_t column) {
  const combine_stage *stage = &p->combine;
  double sum = bias_at(&stage->bias, column);
  for (int64_t entry = 0; entry < entries_in_use(&p->list); entry++) {
    float scale = matrix_at(&stage->x, token, entry);
    if (stage->masks_x && masked(scale, stage->threshold) == 0) continue;
    sum += (double)scale * matrix_at(&stage->weight, neuron_of(&p->list, entry), column);
  }
  return activate((float)sum, stage->activation);
}

static thin_status launch(const kernel_job *job) {
  gather_problem p = problem_with_workspace(job);
  for (int64_t token = 0; token < p.tokens; token++) {
    for (int64_t entry = 0; p.projects && entry < p.list.length; entry++) {
      matrix_set(&p.project.y, token, entry, projected(&p, token, entry));
    }
    for (int64_t column = 0; p.combines && column < p.hidden; column++) {
      matrix_set(&p.combine.y, token, column, combined(&p, token, column));
    }
  }
  return THIN_OK;
}

static size_t workspace(const kernel_job *job) { return between_stages_bytes(job->problem); }

const kernel gather_reference[] = {
    {"reference", TARGET_PLAIN, DTYPES_FLOAT, .cost = reference_cost, .workspace = workspace,
     .launch = launch},
    {0},
};
