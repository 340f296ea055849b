/* Property tests, whose cases are drawn from seeds. A seed gives the same case on any one kind of device. */
#pragma once

#include "harness.h"

/* The body draws and checks one case. The simulator runs this many, and other devices a multiple of it.
 * THIN_TEST_SEED sets the first case's seed, and THIN_TEST_CASES their number. */
#define PROPERTY_TEST(name, simulated_cases)                            \
  static void name##_case(void);                                        \
  TEST(name, ANYWHERE) { for_each_seed(name##_case, simulated_cases); } \
  static void name##_case(void)

void for_each_seed(void (*check)(void), int simulated_cases);

static inline bool one_in(int64_t count) { return random_below(&seed, count) == 0; }

static inline int64_t draw_between(int64_t least, int64_t most) {
  return least + random_below(&seed, most - least + 1);
}

/* Whether to do something that fast kernels avoid. It is never so in some cases, and often in others. */
bool draw_oddity(void);

/* Favours small sizes, and those at or beside a multiple of a power of two. */
int64_t draw_size(int64_t least, int64_t most);

/* Strides for the view's type and shape, under which no two elements meet. Gives how many elements should
 * come before the lowest address, from one that is well aligned. */
int64_t draw_strides(thin_tensor *view);

static inline thin_dtype draw_float_dtype(void) { return (thin_dtype)draw_between(THIN_F32, THIN_BF16); }
static inline thin_dtype draw_tested_dtype(void) {
  return tested_dtype((int)random_below(&seed, tested_dtypes()));
}

/* Its value is the block size. */
static inline thin_pattern draw_block_pattern(void) { return (thin_pattern)(16 << random_below(&seed, 4)); }

static inline thin_activation draw_activation(void) {
  return (thin_activation)draw_between(THIN_IDENTITY, THIN_SQUARED_RELU);
}
