// Defines both stages' kernels for one row of a list of tiles (params.h).
#pragma once

#include "gather/gpu/combine.cuh"
#include "gather/gpu/project.cuh"
#include "gather/gpu/tiled.cuh"

template <class T, method METHOD, int TOKENS, int ROWS, int DEPTH, bool HOPPER>
DEVICE void project(const project_params &params) {
  if constexpr (METHOD == method::tiled) {
    project_tiled<T, HOPPER>(params);
  } else {
    project_kernel<T, METHOD, TOKENS, ROWS, DEPTH, HOPPER>{params}.run();
  }
}

template <class T, method METHOD, int TOKENS, int DEPTH, bool HOPPER>
DEVICE void combine(const combine_params &params) {
  if constexpr (METHOD == method::tiled) {
    combine_tiled<T, HOPPER>(params);
  } else {
    combine_kernel<T, METHOD, TOKENS, DEPTH, HOPPER>{params}.run();
  }
}

// Projecting one token takes few registers, so twice as many blocks fit.
#define STAGE_KERNELS(T, arch, how, tokens, rows, project_depth, combine_depth, blocks)     \
  KERNEL(sm##arch##_project_##how##tokens##_##T, project_params, PROJECT_MAX_WARPS *WARP,   \
         (blocks) * ((tokens) == 1 ? 2 : 1)) {                                              \
    project<T, method::how, tokens, rows, project_depth, arch == 90>(params);               \
  }                                                                                         \
  KERNEL(sm##arch##_combine_##how##tokens##_##T, combine_params, COMBINE_THREADS, blocks) { \
    combine<T, method::how, tokens, combine_depth, arch == 90>(params);                     \
  }

#define TILE_KERNELS(arch, types, ...) TYPES_##types(STAGE_KERNELS, arch, __VA_ARGS__)
