#pragma once

#include <algorithm>

#include "cuda/ptx/memory.cuh"

using sim::arrive_without_waiting;

inline int take_ticket(int *counter) {
  const int ticket = load_global(counter);
  store_global(counter, ticket + 1);
  return ticket;
}

inline int least_in_warp(int value) {
  for (int distance = 1; distance < WARP; distance *= 2)
    value = std::min(value, shuffle(value, thread_index() ^ distance));
  return value;
}
