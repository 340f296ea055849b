// Stacks that take turns on one host thread. swapcontext would do, but it makes a system call at every
// switch.
#pragma once

#include <cstddef>

namespace sim {

struct fiber {
  void *stack_pointer = nullptr;
  char *stack = nullptr;
};

// Prepares a fiber on reusable stack number `slot`. `entry` must never return.
void fiber_start(fiber &made, size_t slot, void (*entry)());

// From the scheduler into a fiber, and back.
void fiber_resume(fiber &target);
void fiber_yield(fiber &current);

}  // namespace sim
