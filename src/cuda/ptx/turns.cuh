// Sharing out work and time: tickets, a warp's vote on what comes next, and one-way signals.
#pragma once

#include "cuda/ptx/types.cuh"

// Adds one to a counter in global memory, and gives what it held.
DEVICE int take_ticket(int *counter) { return atomicAdd(counter, 1); }

// The whole warp must take part.
DEVICE int least_in_warp(int value) { return __reduce_min_sync(~0U, value); }

// Counts towards a sync_threads of the same barrier and number, and goes on.
DEVICE void arrive_without_waiting(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
