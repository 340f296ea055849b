/* A row of Hopper's kernel table, as launch.c, schedule.c and cost.c see it. */
#pragma once

#include "two_four/gpu/hopper/params.h"
#include "two_four/gpu/launch.h"

typedef struct {
  const char *stem;
  int rows, tokens;
  int peers, splits;
  bool promotes;
  bool cuts; /* its last wave may have low tiles */
} sm90_config;

static inline int cluster_of(const sm90_config *config) { return config->peers * config->splits; }

static inline int depth_of(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const sm90_config *config = job->config;
  return SM90_DEPTH(p->form, config->rows, config->tokens);
}

static inline int slots_for(const kernel_job *job) {
  return job->context->cuda->cluster_slots[cluster_of(job->config)];
}

static inline int64_t row_tiles(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const sm90_config *config = job->config;
  return divide_up(p->rows, (int64_t)config->rows * config->peers);
}

static inline int64_t token_tiles(const kernel_job *job) {
  const linear_problem *p = job->problem;
  const sm90_config *config = job->config;
  return divide_up(p->tokens, config->tokens);
}

tile_schedule sm90_schedule(const kernel_job *job);

/* Describes x to TMA: its whole tiles, and the short last one. */
thin_status sm90_map_x(const kernel_job *job, const thin_tensor *x, sm90_params *params);

/* Fills in the parameters, and lowers `shared_bytes` from what the kernel may take to what it needs. `x` is
 * as for gpu_linear_prepare. */
thin_status sm90_linear_prepare(const kernel_job *job, sm90_params *params, int *shared_bytes,
                                thin_tensor *x);

/* The estimated microseconds, and the bytes of a copy of x whose rows start on cache lines, if one pays. */
double sm90_linear_cost(const kernel_job *job);
size_t sm90_realigned_x_bytes(const kernel_job *job);
