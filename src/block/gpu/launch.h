/* What the launchers of the GPU's kernels share. */
#pragma once

#include <math.h>

#include "block/block.h"
#include "block/gpu/params.h"
#include "core/dtype.h"
#include "core/status.h"
#include "core/tensor.h"
#include "cuda/host/launch.h"

/* The share of a product that one task has. */
typedef struct {
  int lines; /* one, except in sweeps and patches */
  int width; /* of j */
} task_shape;

run_direction runs_of(const thin_tensor *stack);

/* Why tasks of this shape cannot serve, or null. */
const char *refuses_tasks(const kernel_job *job, task_shape shape);

int64_t count_tasks(const kernel_job *job, task_shape shape);

size_t product_workspace(const kernel_job *job);

/* Describes the tasks, and copies an awkward x into the workspace. */
thin_status prepare_tasks(const kernel_job *job, task_shape shape, product_params *params);

/* How many tiles one line wide a product has, and how much of k each sums, if its lines are alike. */
typedef struct {
  double tiles, depth;
} tile_load;

tile_load estimate_tiles(const block_product *p, int width);

/* The microseconds that the operands take to cross the memory bus once. */
double memory_cost(const kernel_job *job);
