/* The workspace holds the packed tokens, and then any aligned copies of x and of the gate. */
#include "two_four/gpu/inputs/packing.h"

#include "two_four/gpu/inputs/params.h"
#include "two_four/gpu/launch.h"

static size_t copy_bytes(const thin_tensor *matrix) {
  return matrix->rank ? (size_t)round_up((int64_t)cuda_aligned_copy_bytes(matrix), WORKSPACE_ALIGNMENT) : 0;
}

size_t input_packing_bytes(const kernel_job *job) {
  const input_problem *p = job->problem;
  const linear_problem product = swapped_product(job->context, p);
  return packed_inputs_bytes(&product) + copy_bytes(&p->x) + copy_bytes(&p->gate);
}

/* Copies the matrix to `offset` in the workspace, if the kernel cannot read it as it is. */
static thin_status align_rows_at(const kernel_job *job, size_t offset, const thin_tensor *matrix,
                                 thin_tensor *aligned) {
  kernel_job copy = *job;
  copy.workspace = (char *)job->workspace + offset;
  return cuda_align_rows(&copy, matrix, aligned);
}

enum { ROUNDING_LEAST_THREADS = 128 };

/* Longer tokens leave room for fewer blocks on an SM, so each needs more threads to keep memory busy. */
static cuda_grid rounding_grid(const packing_params *params) {
  const int columns = params->steps * SLAB_COLUMNS_OF(FORM_W8A8_SLABS);
  int threads = ROUNDING_LEAST_THREADS;
  while (threads < ROUNDING_MOST_THREADS && 72 * threads < columns) threads *= 2;
  return (cuda_grid){.blocks = round_up(params->tokens, SLAB_ROWS) / ROUNDING_TOKENS,
                     .threads = threads,
                     .shared_bytes = ROUNDING_PEAK_BYTES + ROUNDING_TOKENS * columns};
}

static cuda_grid packing_grid(const packing_params *params) {
  const int64_t chunks = (int64_t)params->steps * SLAB_COLUMNS / CHUNK_COLUMNS;
  return (cuda_grid){
      .blocks = round_up(params->tokens, SLAB_ROWS) / QUARTER_ROWS * divide_up(chunks, PACKING_BLOCK_CHUNKS),
      .threads = PACKING_THREADS};
}

thin_status pack_inputs(const kernel_job *job, bool on_hopper, linear_problem *product) {
  const input_problem *p = job->problem;
  *product = swapped_product(job->context, p);
  place_packed_inputs(product, job->workspace);
  thin_tensor x, gate = {0};
  TRY(align_rows_at(job, packed_inputs_bytes(product), &p->x, &x));
  if (p->gate.rank)
    TRY(align_rows_at(job, packed_inputs_bytes(product) + copy_bytes(&p->x), &p->gate, &gate));
  const packing_params params = {
      .x = x.data,
      .gate = gate.data,
      .x_stride = x.strides[0],
      .gate_stride = gate.strides[0],
      .importance = p->importance.data,
      .importance_stride = p->importance.strides[0],
      .importance_is_aligned = p->importance.strides[0] == 1 && is_aligned(p->importance.data, 16),
      .activation = p->activation,
      .tokens = (int)product->rows,
      .columns = (int)product->columns,
      .steps = (int)gpu_linear_steps(product),
      .slabs = job->workspace,
      .scales = (float *)product->parts[0].scale};
  const entry_name entry =
      name_entry(x.dtype, "%s_%s_inputs", on_hopper ? "sm90" : "sm80", rounds_inputs(p) ? "round" : "pack");
  cuda_grid grid = rounds_inputs(p) ? rounding_grid(&params) : packing_grid(&params);
  grid.entry = entry.text;
  grid.dependent = on_hopper;
  return cuda_launch(job, &grid, &params);
}
