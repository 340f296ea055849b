/* Launching the one-token kernels of sm90_rows.cu. */
#include <math.h>

#include "gather/gpu_launch.h"
#include "gather/rows_params.h"

enum {
  WARP_BYTES = 32 * ROWS_PIECES * PIECE_BYTES, /* of a row, for each consumer warp */
  COMBINE_TILE_BYTES = 8192,
  SPARE_BYTES = 16384, /* of an SM's shared memory, so that the second kernel's blocks can wait beside ours */
};

typedef struct {
  int matrices, stages;
  int64_t tile_bytes, tiles, shares;
} rows_shape;

/* An MLP needs whole rows in one block. A sum of rows is cut into tiles of columns, to keep the partial sums
 * few. */
static rows_shape shape_of(const kernel_job *job) {
  const gather_problem *p = job->problem;
  const cuda_device *gpu = job->context->cuda;
  int64_t row_bytes = larger(p->hidden * dtype_bytes(p->dtype), PIECE_BYTES);
  rows_shape shape = {.matrices = 1 + p->projects + (p->project.up.rank != 0)};
  shape.tiles =
      p->projects ? 1 : divide_up(row_bytes, gather_knob[1] ? gather_knob[1] * 1024 : COMBINE_TILE_BYTES);
  shape.tile_bytes = shape.tiles == 1 ? row_bytes : round_up(divide_up(row_bytes, shape.tiles), 128);
  shape.tiles = divide_up(row_bytes, shape.tile_bytes);
  shape.shares = larger(1, smaller(gpu->sm_count / shape.tiles, p->list.length));
  int64_t room =
      gather_knob[2] ? gather_knob[2] * 1024 : gpu->shared_bytes - SPARE_BYTES - ROWS_SCRATCH_BYTES;
  shape.stages = (int)smaller(room / (shape.matrices * shape.tile_bytes), ROWS_MOST_STAGES);
  return shape;
}

static const char *refuses(const kernel_job *job) {
  const gather_problem *p = job->problem;
  if (p->tokens != 1) return "it takes one token";
  if (!p->combines || (p->projects && p->combine.masks_x)) return "it serves gathered MLPs and sums of rows";
  rows_shape shape = shape_of(job);
  if (shape.tile_bytes > ROWS_MOST_CONSUMERS / 32 * WARP_BYTES || shape.stages < 2)
    return "the rows are too long";
  return refuses_unless_in_whole_pieces(p);
}

static double cost(const kernel_job *job) {
  const gather_problem *p = job->problem;
  rows_shape shape = shape_of(job);
  double entries = (double)divide_up(p->list.length, shape.shares), entry_us = p->projects ? 0.4 : 0.08;
  return 1.5 + fmax(memory_cost(job), entries * entry_us * (p->combine.masks_x ? 0.5 : 1));
}

static size_t workspace(const kernel_job *job) {
  return (size_t)(shape_of(job).shares * ((const gather_problem *)job->problem)->hidden) * sizeof(float);
}

static vector_params first_row_of(const thin_tensor *matrix) {
  return (vector_params){matrix->data, matrix->strides[1]};
}

static thin_status launch(const kernel_job *job) {
  static const typed_entries mlp = ENTRIES("sm90_rows_mlp"), combine = ENTRIES("sm90_rows_combine"),
                             total = ENTRIES("sm90_rows_total");
  const gather_problem *p = job->problem;
  rows_shape shape = shape_of(job);
  rows_params rows = {.x = first_row_of(p->projects ? &p->project.x : &p->combine.x),
                      .weights = {matrix_of(&p->project.weight), matrix_of(&p->project.up)},
                      .biases = {vector_of(&p->project.bias), vector_of(&p->project.up_bias)},
                      .list = list_of(&p->list, p->neurons),
                      .partials = job->workspace,
                      .matrices = shape.matrices,
                      .hidden = (int)p->hidden,
                      .tile_columns = (int)shape.tile_bytes / dtype_bytes(p->dtype),
                      .shares = (int)shape.shares,
                      .stages = shape.stages,
                      .activation = p->project.activation,
                      .threshold = p->combine.threshold,
                      .knob = gather_knob[3],
                      .masks_x = p->combine.masks_x};
  rows.weights[shape.matrices - 1] = matrix_of(&p->combine.weight);
  /* It asks for nearly all the shared memory, so that no two blocks land on one SM. */
  cuda_grid grid = {.entry = (p->projects ? mlp : combine)[p->dtype],
                    .blocks = shape.tiles * shape.shares,
                    .threads = 32 * (1 + (int)divide_up(shape.tile_bytes, WARP_BYTES)),
                    .shared_bytes = job->context->cuda->shared_bytes - SPARE_BYTES,
                    .dependent = true};
  TRY(cuda_launch(job, &grid, &rows));

  total_params sum = {rows.partials, first_row_of(&p->combine.y), vector_of(&p->combine.bias), rows.hidden,
                      rows.shares,   p->combine.activation};
  grid = (cuda_grid){.entry = total[p->dtype],
                     .blocks = divide_up(p->hidden, TOTAL_COLUMNS),
                     .threads = TOTAL_THREADS,
                     .shared_bytes = TOTAL_SHARED_BYTES,
                     .dependent = true};
  return cuda_launch(job, &grid, &sum);
}

const kernel gather_sm90_rows[] = {
    {"sm90_gather_rows", TARGET_SM90, DTYPES_FLOAT, .refuses = refuses, .cost = cost, .workspace = workspace,
     .launch = launch},
    {0},
};
