#pragma once

#include "cuda/ptx/all.cuh"
#include "eight_bit_probes.h"

DEVICE uint32_t word_at(const probe_params &params, int byte) { return load_global(params.in + byte / 4); }

DEVICE void load_a_fragment(const probe_params &params, uint32_t (&a)[4]) {
  int row = thread_index() / WARP * 16 + thread_index() % WARP / 4;
  UNROLL for (int at = 0; at < 4; at++) {
    a[at] = word_at(params, a_byte(row + at % 2 * 8, at / 2 * 16 + thread_index() % 4 * 4));
  }
}

// Stores the accumulators as wgmma would hold them, after `multiply` has added to them.
template <class Acc, class Multiply>
DEVICE void probe_product(const probe_params &params, Multiply multiply) {
  Acc acc[PROBE_WIDTH / 2];
  UNROLL for (Acc &sum : acc) sum = FIRST_SUM;
  multiply(acc, word_at(params, METADATA_AT + 4 * thread_index()));
  UNROLL for (int at = 0; at < PROBE_WIDTH / 2; at++) {
    store_global((float *)params.out + thread_index() * (PROBE_WIDTH / 2) + at, float(acc[at]));
  }
}
