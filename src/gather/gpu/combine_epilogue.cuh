// The last steps of every combining kernel.
#pragma once

#include "gather/gpu/elements.cuh"

// Adds up, in rank order, what the blocks of the cluster hold at the same address.
DEVICE four_floats sum_over_cluster(shared_address at, int blocks) {
  four_floats parts[MAX_SPLIT] = {}, total = {};
  UNROLL for (int from = 0; from < MAX_SPLIT; from++) {
    if (from < blocks) parts[from] = load_cluster(in_block(at, from));
  }
  UNROLL for (const four_floats &part : parts) accumulate(total, part);
  return total;
}

// Adds the bias to four columns' accumulators, activates them, and stores those that exist.
template <class T>
DEVICE void store_combined(const combine_params &p, int token, int first, four_floats total) {
  UNROLL for (int at = 0; at < 4; at++) {
    if (first + at < p.hidden) total.at[at] += load_bias<T>(p.bias, first + at);
  }
  activate(total.at, p.activation);
  UNROLL for (int at = 0; at < 4; at++) {
    if (first + at >= p.hidden) break;
    store_global(address_of<T>(p.y, token, first + at), to_bits<T>(total.at[at]));
  }
}
