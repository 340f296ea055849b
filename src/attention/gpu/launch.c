#include "attention/gpu/launch.h"

#include "core/status.h"
#include "cuda/host/stack.h"

enum { STACKS = 8, LANES_PER_QUERY = 8 };

/* A call's 16-bit tensors. Those from `first_output` on are written. */
typedef struct {
  thin_tensor *at[STACKS];
  int first_output;
} stack_list;

static stack_list list_stacks(attention_problem *p) {
  return (stack_list){{&p->q, &p->k, &p->v, &p->d_o, &p->o, &p->dq, &p->dk, &p->dv}, p->d_o.data ? 5 : 4};
}

static int64_t elements_of(const thin_tensor *stack) {
  return stack->shape[0] * stack->shape[1] * stack->shape[2] * stack->shape[3];
}

void *take_workspace(const kernel_job *job, size_t *used, int64_t bytes) {
  uintptr_t start = (uintptr_t)job->workspace + *used;
  *used += (size_t)round_up(bytes, WORKSPACE_ALIGNMENT);
  return (void *)start;
}

/* Gives the bytes that are taken. */
static size_t place_in_workspace(const kernel_job *job, attention_params *params) {
  *params = (attention_params){.problem = *(const attention_problem *)job->problem};
  attention_problem *p = &params->problem;
  size_t used = KERNEL_SCRATCH_BYTES;
  if (p->d_o.data) {
    params->padded_queries = (int32_t)round_up(p->lengths[BY_ROW], MAX_BLOCK);
    params->statistics =
        take_workspace(job, &used, (int64_t)sizeof(float[2]) * p->batch * p->heads * params->padded_queries);
  }
  const stack_list stacks = list_stacks(p);
  for (int at = 0; at < STACKS; at++) {
    thin_tensor *stack = stacks.at[at];
    if (!stack->data || cuda_can_map_stack(stack)) continue;
    stack->data = take_workspace(job, &used, elements_of(stack) * (int64_t)sizeof(uint16_t));
    stack->strides[3] = 1;
    for (int axis = 2; axis >= 0; axis--)
      stack->strides[axis] = stack->strides[axis + 1] * stack->shape[axis + 1];
  }
  return used;
}

size_t attention_workspace(const kernel_job *job) {
  attention_params params;
  return place_in_workspace(job, &params);
}

static thin_status copy_stacks(const kernel_job *job, const stack_list *from, const stack_list *to, int begin,
                               int end) {
  for (int at = begin; at < end; at++) {
    if (from->at[at]->data == to->at[at]->data) continue;
    const cuda_grid grid = cuda_striding_grid(job, "sm80_attention_copy", elements_of(to->at[at]));
    TRY(cuda_launch(job, &grid, &(stack_copy_params){*from->at[at], *to->at[at]}));
  }
  return THIN_OK;
}

static thin_status find_statistics(const kernel_job *job, const attention_params *params) {
  const attention_problem *p = &params->problem;
  const entry_name entry = name_entry(p->q.dtype, "sm80_attention_statistics");
  const cuda_grid grid = {.entry = entry.text,
                          .blocks = (int64_t)p->batch * p->heads * params->padded_queries / 32,
                          .threads = 32 * LANES_PER_QUERY};
  return cuda_launch(job, &grid, params);
}

thin_status run_attention_on_gpu(const kernel_job *job, side_launcher launch, bool dq_finds_statistics) {
  attention_problem given = *(const attention_problem *)job->problem;
  attention_params params;
  place_in_workspace(job, &params);
  const stack_list theirs = list_stacks(&given), ours = list_stacks(&params.problem);
  TRY(copy_stacks(job, &theirs, &ours, 0, ours.first_output));
  if (given.d_o.data && !(given.dq.data && dq_finds_statistics)) TRY(find_statistics(job, &params));
  if (!given.d_o.data || given.dq.data) TRY(launch(job, &params, BY_ROW));
  if (given.dk.data) TRY(launch(job, &params, BY_COLUMN));
  return copy_stacks(job, &ours, &theirs, ours.first_output, STACKS);
}

const char *refuses_attention_tasks(const kernel_job *job) {
  const attention_problem *p = job->problem;
  const int64_t query_lines = (int64_t)p->heads * p->layout.lengths[BY_ROW];
  const int64_t key_lines = p->dk.data ? (int64_t)p->key_heads * p->layout.lengths[BY_COLUMN] : 0;
  const int64_t tasks = p->batch * larger(query_lines, key_lines) * divide_up(p->layout.block, 64);
  return tasks > THIN_MAX_SIZE / 2 ? "there are too many tiles" : NULL;
}

void plan_attention_tasks(const kernel_job *job, attention_params *params, layout_side side, int tokens) {
  const attention_problem *p = &params->problem;
  const int64_t plane_bytes = (int64_t)sizeof(uint16_t[2]) * p->lengths[1 - side] * p->size;
  /* Each half of L2 keeps its own copy, and two sections overlap as one ends. */
  const int64_t fitting = job->context->cuda->l2_bytes / 4 / plane_bytes;
  params->planes = p->batch * (side == BY_ROW ? p->heads : p->key_heads);
  params->section_planes = (int32_t)smaller(
      params->planes, side == BY_ROW ? larger(fitting, 1) * p->group : larger(fitting / p->group, 1));
  params->tasks_per_plane = (int32_t)divide_up((int64_t)p->layout.lengths[side] * p->layout.block, tokens);
  params->candidates =
      params->section_planes < params->planes ? (int32_t)divide_up(params->tasks_per_plane, 16) : 0;
}
