#pragma once

#include "sim.h"

template <class Value>
Value load_settled(const Value *from) {
  sim::check_global(from, sizeof *from, sizeof *from, sim::access::early_read);
  return *from;
}

inline packet<uint32_t, 4> load_streaming(const packet<uint32_t, 4> *from) { return load_settled(from); }
