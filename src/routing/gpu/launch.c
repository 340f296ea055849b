/* Launching the routing kernels (sort.cuh and combine.cuh). Hopper's differ only in their dependent launch.
 */
#include "cuda/host/launch.h"

#include "routing/gpu/params.h"
#include "routing/routing.h"

typedef struct {
  const char *entry;
  bool is_dependent;
} routing_config;

static thin_status launch_sort(const kernel_job *job) {
  const routing_config *config = job->config;
  sort_problem p = *(const sort_problem *)job->problem;
  p.is_aligned = cuda_can_map(&p.x) && cuda_can_map(&p.to.rows);
  const cuda_grid grid = {.entry = config->entry,
                          .blocks = larger(1, smaller(p.choices, job->context->cuda->sm_count)),
                          .threads = SORT_THREADS,
                          .shared_bytes = 2 * (p.experts + 1) * (int)sizeof(int),
                          .dependent = config->is_dependent};
  return cuda_launch(job, &grid, &p);
}

static thin_status launch_combine(const kernel_job *job) {
  const routing_config *config = job->config;
  combine_problem p = *(const combine_problem *)job->problem;
  p.is_aligned = p.y.dtype != THIN_F32 && cuda_can_map(&p.rows) && cuda_can_map(&p.y);
  const cuda_grid grid = {
      .entry = config->entry,
      .blocks = p.y.shape[0] * divide_up(p.y.shape[1] / combined_columns(&p), COMBINE_THREADS),
      .threads = COMBINE_THREADS,
      .dependent = config->is_dependent};
  return cuda_launch(job, &grid, &p);
}

#define ROW(name, target, dtypes, function)                                         \
  {                                                                                 \
    name, target, dtypes, .launch = (function), .config = &(const routing_config) { \
      name, (target) == TARGET_SM90                                                 \
    }                                                                               \
  }

const kernel routing_gpu_sort[] = {
    ROW("sm90_sort_tokens", TARGET_SM90, DTYPES_FLOAT | DTYPES_8_BIT, launch_sort),
    ROW("sm80_sort_tokens", TARGET_SM80, DTYPES_FLOAT | DTYPES_8_BIT, launch_sort),
    {0},
};

const kernel routing_gpu_combine[] = {
    ROW("sm90_combine_tokens", TARGET_SM90, DTYPES_FLOAT, launch_combine),
    ROW("sm80_combine_tokens", TARGET_SM80, DTYPES_FLOAT, launch_combine),
    {0},
};
