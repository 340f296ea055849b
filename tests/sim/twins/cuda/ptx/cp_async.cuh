#pragma once

#include "sim.h"

using sim::cp_async_commit;

inline void cp_async(shared_address to, const void *from, bool real = true) { sim::cp_async(to, from, real); }

inline void cp_async_early(shared_address to, const void *from) {
  sim::cp_async(to, from, true, sim::access::early_read);
}

template <int PENDING>
void cp_async_wait() {
  sim::cp_async_wait(PENDING);
}
