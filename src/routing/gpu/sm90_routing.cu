// Sorting and combining tokens, with Hopper's dependent launch.
#include "routing/gpu/combine.cuh"
#include "routing/gpu/sort.cuh"

KERNEL(sm90_sort_tokens, sort_problem, SORT_THREADS, 1) {
  allow_next_kernel();
  const sort_kernel sort = {params};
  sort.start();
  wait_for_previous_kernel();
  sort.run();
}

KERNEL(sm90_combine_tokens, combine_problem, COMBINE_THREADS, 4) {
  allow_next_kernel();
  const combine_kernel combine = {params};
  wait_for_previous_kernel();
  combine.run();
}
