// Defines both stages' kernels for one row of a list of tiles (gpu_params.h).
#pragma once

#include "gather/combine.cuh"
#include "gather/project.cuh"

#define STAGE_KERNELS(T, arch, how, tokens, rows, project_depth, combine_depth, blocks)                     \
  KERNEL(sm##arch##_project_##how##tokens##_##combine_depth##_##T, project_params, PROJECT_MAX_WARPS *WARP, \
         1) {                                                                                               \
    project_kernel<T, method::how, tokens, rows, project_depth, arch == 90>{params}.run();                  \
  }                                                                                                         \
  KERNEL(sm##arch##_combine_##how##tokens##_##combine_depth##_##T, combine_params, COMBINE_THREADS,         \
         blocks) {                                                                                          \
    combine_kernel<T, method::how, tokens, combine_depth, arch == 90>{params}.run();                        \
  }

#define TILE_KERNELS(arch, types, ...) TYPES_##types(STAGE_KERNELS, arch, __VA_ARGS__)
