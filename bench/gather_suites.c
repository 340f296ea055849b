/* The cases of activation sparsity. */
#include "gather.h"

enum { NEURONS = 13824, HIDDEN = 5120 }; /* Llama-2-13B's MLP */

static void add(case_list *list, gather_operation operation, int64_t out, int64_t in, int64_t tokens,
                double density) {
  add_case(list, (bench_case){.operation = &gather_operations[operation],
                              .out = out,
                              .in = in,
                              .tokens = tokens,
                              .density = density});
}

/* The layers of the `decode` suite, with half of each token's inputs dropped. */
void threshold_suite(case_list *list) {
  size_t first = list->count;
  add_suite(list, "decode");
  for (; first < list->count; first++) list->cases[first].operation = &gather_operations[THRESHOLD_LINEAR];
}

void gather_suite(case_list *list) {
  static const double densities[] = {1.0 / NEURONS, 0.01, 0.1, 0.25, 0.5, 1};
  for (size_t at = 0; at < COUNT_OF(densities); at++)
    add(list, GATHER_MLP, NEURONS, HIDDEN, 1, densities[at]);
  add(list, GATHER_GEMV, NEURONS, HIDDEN, 1, 0.5);
  add(list, GATHER_TRANSPOSED_GEMV, HIDDEN, NEURONS, 1, 0.5);
  add(list, THRESHOLD_MLP, NEURONS, HIDDEN, 1, 0.5);
  threshold_suite(list);
  for (int64_t tokens = 4; tokens <= 64; tokens *= 4) {
    add(list, GATHER_MLP, NEURONS, HIDDEN, tokens, 0.1);
    add(list, GATHER_MLP, NEURONS, HIDDEN, tokens, 0.5);
    add(list, GATHER_MLP, NEURONS, HIDDEN, tokens, 1);
    if (tokens <= 16) add(list, THRESHOLD_LINEAR, 4096, 14336, tokens, 0.5);
  }
}

void gather_cpu_suite(case_list *list) {
  add(list, GATHER_MLP, NEURONS, HIDDEN, 1, 0.1);
  for (int64_t tokens = 1; tokens <= 16; tokens *= 4) add(list, GATHER_MLP, NEURONS, HIDDEN, tokens, 0.5);
  add(list, GATHER_MLP, NEURONS, HIDDEN, 1, 1);
  add(list, THRESHOLD_MLP, NEURONS, HIDDEN, 1, 0.5);
  add(list, THRESHOLD_LINEAR, 4096, 14336, 1, 0.5);
}
