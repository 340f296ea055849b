/* Launching the kernels that choose attention's blocks, and fill in for the dropped ones. */
#include "attention/gpu/launch.h"
#include "attention/gpu/selection_params.h"
#include "attention/selection.h"
#include "core/dtype.h"
#include "cuda/host/stack.h"

static const selection_kernels sm90_kernels;

static thin_status copy(const kernel_job *job, const thin_tensor *from, const thin_tensor *to) {
  const int64_t *shape = to->shape;
  const cuda_grid grid =
      cuda_striding_grid(job, "sm80_attention_copy", shape[0] * shape[1] * shape[2] * shape[3]);
  return cuda_launch(job, &grid, &(stack_copy_params){*from, *to});
}

static thin_status pool(const kernel_job *job, const pooling *what) {
  const int64_t *shape = what->to.shape;
  const entry_name entry = name_entry(what->from.dtype, "sm80_selection_pool");
  const int64_t pieces = shape[0] * shape[1] * shape[2] * shape[3] / 8;
  return cuda_launch(job, &(cuda_grid){entry.text, divide_up(pieces, POOL_THREADS), .threads = POOL_THREADS},
                     what);
}

static thin_status stream_keys(const kernel_job *job, const selection_problem *s, const char *name,
                               int operands, int64_t blocks) {
  const int size = padded_head_size(&s->attention);
  const entry_name entry = name_entry(s->attention.q.dtype, "sm%d_selection_%s_%d",
                                      job->config == &sm90_kernels ? 90 : 80, name, size);
  const cuda_grid grid = {entry.text, blocks, 2 * STREAM_QUERIES,
                          .shared_bytes = STREAM_BYTES(size, operands)};
  return cuda_launch(job, &grid, s);
}

static thin_status attend_samples(const kernel_job *job, const selection_problem *s, bool of_probes) {
  const int64_t blocks = s->planes * divide_up(s->attention.lengths[BY_COLUMN], SPAN_KEYS) *
                         divide_up(count_samples(s, of_probes), STREAM_QUERIES);
  return stream_keys(job, s, of_probes ? "probes" : "scores", 1 + of_probes, blocks);
}

static thin_status run_step(const kernel_job *job, const selection_problem *s) {
  const int shared_bytes = s->step == MEASURE_PROBES ? SCRATCH_FLOATS * (int)sizeof(float) : 0;
  return cuda_launch(
      job, &(cuda_grid){"sm80_selection_step", count_items(s), 32, .shared_bytes = shared_bytes}, s);
}

static thin_status fill(const kernel_job *job, const selection_problem *s) {
  const attention_problem *p = &s->attention;
  return stream_keys(job, s, "fill", 2,
                     (int64_t)p->batch * p->heads * divide_up(p->lengths[BY_ROW], STREAM_QUERIES));
}

static const char *sm90_refuses(const kernel_job *job) {
  const selection_problem *s = job->problem;
  return s->attention.size > 128 ? "it takes head sizes up to 128" : NULL;
}

/* Only the instructions of their products differ. */
static const selection_kernels sm80_kernels = {pool, attend_samples,     run_step,
                                               fill, cuda_can_map_stack, copy},
                               sm90_kernels = {pool, attend_samples,     run_step,
                                               fill, cuda_can_map_stack, copy};

const kernel gpu_selection[] = {
    {"sm90_wgmma_selection", TARGET_SM90, DTYPES_16_BIT, sm90_refuses, .workspace = selection_workspace,
     .launch = launch_selection, .config = &sm90_kernels},
    {"sm80_mma_selection", TARGET_SM80, DTYPES_16_BIT, .workspace = selection_workspace,
     .launch = launch_selection, .config = &sm80_kernels},
    {0},
};
