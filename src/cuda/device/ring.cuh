// A ring of stages in shared memory, filled by one loader and drained by consumers. Each stage has two
// barriers: `full` ends when its bytes have landed, and `empty` when every consumer that shares it has let
// go.
#pragma once

#include "cuda/device/ptx/bulk.cuh"

// One thread's place in the ring.
struct ring {
  shared_address barriers;
  int stages;
  int stage = 0;
  int lap = 0;  // its parity

  DEVICE shared_address full(int at) const { return barriers + 16 * at; }
  DEVICE shared_address empty(int at) const { return barriers + 16 * at + 8; }

  // One thread calls this, and the cluster must sync before any use.
  DEVICE void init(int releases) const {
    for (int at = 0; at < stages; at++) {
      barrier_init(full(at), 1);
      barrier_init(empty(at), releases);
    }
    publish_barriers();
  }

  // The loader waits for the stage to be free, and says how many bytes will fill it.
  DEVICE void claim(int bytes) const {
    barrier_wait(empty(stage), lap ^ 1);
    barrier_arrive_expecting(full(stage), bytes);
  }

  DEVICE void wait_until_full() const { barrier_wait(full(stage), lap); }

  DEVICE void advance() {
    if (++stage == stages) {
      stage = 0;
      lap ^= 1;
    }
  }
};
