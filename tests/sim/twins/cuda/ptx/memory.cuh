#pragma once

#include "cuda/ptx/thread.cuh"

using sim::commit_copies;
using sim::in_block;
using sim::load_matrices;
using sim::shared_base;
using sim::store_matrices_transposed;

template <class Value>
Value load_global(const Value *from) {
  sim::check_global(from, sizeof *from, sizeof *from, sim::access::read);
  return *from;
}

template <class Value>
void store_global(Value *to, Value value) {
  sim::check_global(to, sizeof *to, sizeof *to, sim::access::write);
  *to = value;
}

inline uint32_t load_weight(const uint32_t *from) {
  sim::check_global(from, sizeof *from, sizeof *from, sim::access::early_read);
  return *from;
}

inline void atomic_min(uint64_t *at, uint64_t value) {
  if (value < load_global(at)) store_global(at, value);
}

template <class Value>
Value load_shared(shared_address from) {
  Value value;
  sim::read_shared(&value, from, sizeof value);
  return value;
}

template <class Value>
void store_shared(shared_address to, Value value) {
  sim::write_shared(to, &value, sizeof value);
}

inline void copy_async(shared_address to, const void *from, bool real = true) {
  sim::copy_async(to, from, real);
}

template <int PENDING>
void wait_for_copies() {
  sim::wait_for_copies(PENDING);
}

inline packet<float, 4> load_cluster(shared_address from, bool real = true) {
  packet<float, 4> value = {};
  if (real) sim::read_cluster(&value, from, sizeof value);
  return value;
}
