/* What the block family's CPU kernels share. */
#pragma once

#include "block/block.h"
#include "cpu/activation.h"
#include "cpu/cpu.h"

/* Roughly a product's multiply-adds. */
static inline double product_work(const block_product *p) {
  return blocks_in_all(&p->layout, p->batch, p->heads) * p->layout.block * p->layout.block *
         (double)p->other.shape[p->is_sampled ? 3 : 2];
}

/* Adds the bias to the accumulators of LANES of i, activates them, and stores those that exist. */
static inline void finish_along_i(const block_product *p, int batch, int plane, int64_t i, int64_t j,
                                  vec acc) {
  const int64_t left = p->out.shape[2] - i;
  if (left <= 0) return;
  if (p->bias.data)
    acc += vec_load_strided(p->bias.data, p->bias.dtype, i * p->bias.strides[0], p->bias.strides[0], left);
  vec_store_strided(p->out.data, p->out.dtype, offset_in(&p->out, batch, plane, i, j), p->out.strides[2],
                    left, vec_activate(acc, p->activation));
}
