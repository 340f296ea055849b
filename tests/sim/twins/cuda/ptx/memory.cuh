#pragma once

#include "sim.h"

using sim::in_block;
using sim::shared_base;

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

template <class Value>
Value load_early(const Value *from) {
  sim::check_global(from, sizeof *from, sizeof *from, sim::access::early_read);
  return *from;
}

inline packet<uint32_t, 4> load_streaming(const packet<uint32_t, 4> *from) { return load_early(from); }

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

inline packet<float, 4> load_cluster(shared_address from) {
  packet<float, 4> value = {};
  sim::read_cluster(&value, from, sizeof value);
  return value;
}

inline void atomic_min(uint64_t *at, uint64_t value) {
  if (value < load_global(at)) store_global(at, value);
}

inline int atomic_increment(int *counter) {
  const int before = load_global(counter);
  store_global(counter, before + 1);
  return before;
}

inline void atomic_increment_shared(shared_address counter) {
  store_shared(counter, load_shared<uint32_t>(counter) + 1);
}

inline void atomic_or_shared(shared_address word, uint32_t bits) {
  store_shared(word, load_shared<uint32_t>(word) | bits);
}
