// Sorting and combining tokens, on any GPU.
#include "routing/gpu/combine.cuh"
#include "routing/gpu/sort.cuh"

KERNEL(sm80_sort_tokens, sort_problem, SORT_THREADS, 1) {
  const sort_kernel sort = {params};
  sort.start();
  sort.run();
}

KERNEL(sm80_combine_tokens, combine_problem, COMBINE_THREADS, 4) { combine_kernel{params}.run(); }
