#include "draws.h"

#include <stdlib.h>

static _Thread_local int oddities_in_16;

static uint64_t setting(const char *name, uint64_t otherwise) {
  const char *text = getenv(name);
  if (!text) return otherwise;
  char *end;
  uint64_t value = strtoull(text, &end, 10);
  if (*end || value == 0) FAIL_TEST("%s is '%s'; expected a positive number", name, text);
  return value;
}

void for_each_seed(void (*check)(void), int simulated_cases) {
  const uint64_t first = setting("THIN_TEST_SEED", 1);
  const int multiple = on_gpu() ? 6 : 4;
  const uint64_t cases = setting("THIN_TEST_CASES", simulated_cases * (on_simulator() ? 1 : multiple));
  for (uint64_t at = 0; at < cases; at++) {
    begin_drawn_case(first + at);
    oddities_in_16 = (int[]){0, 1, 5}[random_below(&seed, 3)];
    check();
    free_test_memory();
  }
}

bool draw_oddity(void) { return is_drawing() && random_below(&seed, 16) < oddities_in_16; }

int64_t draw_size(int64_t least, int64_t most) {
  if (one_in(24)) return least;
  int64_t size = draw_between(1, larger(1, most >> random_below(&seed, 3)));
  if (most >= 32 && !one_in(3))
    size = round_up(size, 8 << random_below(&seed, 4)) + (one_in(3) ? draw_between(-1, 1) : 0);
  return larger(least, smaller(size, most));
}

static void swap(int *a, int *b) {
  int first = *a;
  *a = *b;
  *b = first;
}

/* With no oddity, the last axis is contiguous, and everything else is a multiple of 16 bytes. */
int64_t draw_strides(thin_tensor *view) {
  const int64_t unit = 16 / dtype_bytes(view->dtype);
  int order[THIN_MAX_RANK] = {0}; /* of the axes, from the innermost */
  for (int at = 0; at < view->rank; at++) {
    order[at] = view->rank - 1 - at;
    if (at > 1 && one_in(3)) swap(&order[at], &order[draw_between(1, at - 1)]);
  }
  if (draw_oddity()) swap(&order[0], &order[random_below(&seed, view->rank)]);
  int64_t stride = draw_oddity() ? draw_between(2, 3) : 1;
  for (int at = 0; at < view->rank; at++) {
    const int axis = order[at];
    view->strides[axis] = draw_oddity() && one_in(2) ? -stride : stride;
    if (view->shape[axis] == 1 && draw_oddity()) view->strides[axis] = draw_between(-9, 9);
    stride *= larger(view->shape[axis], 1);
    if (draw_oddity()) {
      stride += one_in(2) ? 0 : draw_between(1, unit);
    } else {
      stride = round_up(stride, unit) + (one_in(3) ? unit * draw_between(1, 3) : 0);
    }
  }
  return unit * random_below(&seed, 16) + (draw_oddity() ? draw_between(1, unit - 1) : 0);
}
