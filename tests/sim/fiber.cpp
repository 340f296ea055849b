#include "fiber.h"

#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

// Saves the registers that a call must preserve, and continues on another stack.
extern "C" void sim_switch_stack(void **save, void *resume);
asm(R"(
  .pushsection .text
  .hidden sim_switch_stack
  .globl sim_switch_stack
sim_switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace sim {
namespace {

constexpr size_t STACK_BYTES = 64 << 10, GUARD_BYTES = 4096, SAVED_REGISTERS = 6;

std::vector<char *> stacks;
void (*fiber_entry)();
void *scheduler_pointer;
const void *scheduler_stack;
size_t scheduler_bytes;

// AddressSanitizer must be told which stack is in use.
#ifdef __SANITIZE_ADDRESS__
void leaving_for(const void *stack, size_t bytes) { __sanitizer_start_switch_fiber(nullptr, stack, bytes); }
void arrived_from(const void **stack, size_t *bytes) {
  __sanitizer_finish_switch_fiber(nullptr, stack, bytes);
}
void forget_frames(char *stack) { ASAN_UNPOISON_MEMORY_REGION(stack, STACK_BYTES); }
#else
void forget_frames(char *) {}
void leaving_for(const void *, size_t) {}
void arrived_from(const void **, size_t *) {}
#endif

void enter() {
  arrived_from(&scheduler_stack, &scheduler_bytes);
  fiber_entry();
}

char *new_stack() {
  void *memory =
      mmap(nullptr, GUARD_BYTES + STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED || mprotect(memory, GUARD_BYTES, PROT_NONE) != 0) {
    perror("simulator stack");
    abort();
  }
  return static_cast<char *>(memory) + GUARD_BYTES;
}

}  // namespace

void fiber_start(fiber &made, size_t slot, void (*entry)()) {
  while (stacks.size() <= slot) stacks.push_back(new_stack());
  fiber_entry = entry;
  made.stack = stacks[slot];
  forget_frames(made.stack);  // its last owner never returned
  void **top = reinterpret_cast<void **>(made.stack + STACK_BYTES);
  top[-1] = nullptr;  // where a call would have left its return address
  top[-2] = reinterpret_cast<void *>(enter);
  made.stack_pointer = top - 2 - SAVED_REGISTERS;
}

void fiber_resume(fiber &target) {
  leaving_for(target.stack, STACK_BYTES);
  sim_switch_stack(&scheduler_pointer, target.stack_pointer);
  arrived_from(nullptr, nullptr);
}

void fiber_yield(fiber &current) {
  leaving_for(scheduler_stack, scheduler_bytes);
  sim_switch_stack(&current.stack_pointer, scheduler_pointer);
  arrived_from(&scheduler_stack, &scheduler_bytes);
}

}  // namespace sim
