#include "block/gpu/launch.h"

enum { TASKS_PER_SM = 4 };

run_direction runs_of(const thin_tensor *stack) {
  if (runs_are_aligned(stack, 3, 16)) return ALONG_SECOND;
  return runs_are_aligned(stack, 2, 16) ? ALONG_FIRST : SCATTERED;
}

static int64_t ranks_of(const block_product *p, task_shape shape) {
  return divide_up(p->layout.lengths[p->side], shape.lines);
}

/* The host does not know the lines' lengths. A sampled line gets a task for each tile of the average line, or
 * more if that leaves SMs idle, and its tasks take its tiles in turn. */
static int64_t parts_of(const kernel_job *job, task_shape shape) {
  const block_product *p = job->problem;
  const int64_t most = divide_up(p->other.shape[2], shape.width);
  if (!p->is_sampled || shape.lines > 1) return most;
  const double tasks =
      fmax(estimate_tiles(p, shape.width).tiles, TASKS_PER_SM * job->context->cuda->sm_count);
  return smaller(most, (int64_t)ceil(tasks / p->batch / p->heads / p->layout.lengths[BY_ROW]));
}

int64_t count_tasks(const kernel_job *job, task_shape shape) {
  const block_product *p = job->problem;
  return (int64_t)p->batch * p->heads * ranks_of(p, shape) * parts_of(job, shape);
}

const char *refuses_tasks(const kernel_job *job, task_shape shape) {
  return count_tasks(job, shape) > THIN_MAX_SIZE / 2 ? "there are too many tiles" : NULL;
}

static double matrix_bytes(const thin_tensor *stack) {
  return (double)stack->shape[2] * (double)stack->shape[3] * dtype_bytes(stack->dtype);
}

size_t product_workspace(const kernel_job *job) {
  const block_product *p = job->problem;
  return p->awkward_x.data ? cuda_aligned_copy_bytes(&p->awkward_x) : 0;
}

thin_status prepare_tasks(const kernel_job *job, task_shape shape, product_params *params) {
  const block_product *p = job->problem;
  const int64_t parts = parts_of(job, shape);
  /* A band's share of `other` should stay in L2 while all the lines pass over it. */
  const double band = job->context->cuda->l2_bytes / 3.0 / (matrix_bytes(&p->other) / (double)parts + 1);
  *params = (product_params){.product = *p,
                             .own_runs = runs_of(&p->own),
                             .other_runs = runs_of(&p->other),
                             .out_runs = runs_of(&p->out),
                             .width = shape.width,
                             .ranks = (int)ranks_of(p, shape),
                             .parts = (int)parts,
                             .band = (int)fmax(1, round(band)),
                             .tasks = (int)count_tasks(job, shape)};
  if (!p->awkward_x.data) return THIN_OK;
  thin_tensor copy;
  TRY(cuda_align_rows(job, &p->awkward_x, &copy));
  params->product.other.data = copy.data;
  params->product.other.strides[2] = copy.strides[0];
  return THIN_OK;
}

tile_load estimate_tiles(const block_product *p, int width) {
  const double lines = (double)p->batch * p->heads * p->layout.lengths[p->side];
  const double length = blocks_in_all(&p->layout, p->batch, p->heads) * p->layout.block / lines;
  if (p->is_sampled) return (tile_load){lines * fmax(1, length / width + 0.5), (double)p->other.shape[3]};
  return (tile_load){lines * (double)divide_up(p->other.shape[2], width), length};
}

static double stack_bytes(const thin_tensor *stack) {
  return (double)stack->shape[0] * (double)stack->shape[1] * matrix_bytes(stack);
}

/* The share of the peak bandwidth that the kernels reach. */
COST_TERMS block_memory_efficiency = 0.9;

double memory_cost(const kernel_job *job) {
  const block_product *p = job->problem;
  return (stack_bytes(&p->own) + stack_bytes(&p->other) + stack_bytes(&p->out)) /
         (block_memory_efficiency * job->context->cuda->bytes_per_us);
}
