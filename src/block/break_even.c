/* Whether a block weight beats the dense product (docs/reference/block-sparsity.md). Kernels' estimates only
 * rank thinmat's own kernels, so this holds what is known about the dense libraries. */
#include <math.h>

#include "block/block.h"

/* The share of empty blocks at which a large layer with many tokens is as fast as dense. */
COST_TERMS break_even_16 = 0.8, break_even_32 = 0.4, break_even_64 = 0.3, break_even_128 = 0.1,
           break_even_fp32_16 = 0.8, break_even_fp32_32 = 0.75, break_even_fp32_64 = 0.7,
           break_even_fp32_128 = 0.7, break_even_cpu = 0.2;

double block_break_even(thin_device device, thin_dtype dtype, int block) {
  const double shares[2][4] = {
      {break_even_16, break_even_32, break_even_64, break_even_128},
      {break_even_fp32_16, break_even_fp32_32, break_even_fp32_64, break_even_fp32_128}};
  return device == THIN_CPU ? break_even_cpu
                            : shares[dtype == THIN_F32][(block > 16) + (block > 32) + (block > 64)];
}

/* Larger blocks reuse more of what they load. */
double block_value_cost(int block) { return pow(block, -0.55); }
