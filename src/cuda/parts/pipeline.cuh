// A pipeline of stages in shared memory, which producers fill and consumers drain, in a circle. Each stage
// has two mbarriers. The phase of `full` ends when the stage's bytes have landed, and that of `empty` when
// every consumer has released it.
#pragma once

#include "cuda/ptx/all.cuh"

// One thread's place in the pipeline.
struct pipeline {
  shared_address barriers;
  int stages;
  int stage = 0;
  int phase = 0;  // its parity

  DEVICE shared_address full(int at) const { return barriers + 16 * at; }
  DEVICE shared_address empty(int at) const { return barriers + 16 * at + 8; }

  // One thread calls this, and the cluster must sync before any use.
  DEVICE void init(int producers, int releases) const {
    for (int at = 0; at < stages; at++) {
      mbarrier_init(full(at), producers);
      mbarrier_init(empty(at), releases);
    }
    fence_mbarrier_init();
  }

  // As init, for every thread of the block to call. A warp takes long over each barrier, however many of its
  // lanes help, so the warps share the stages.
  DEVICE void init_together(int producers, int releases) const {
    const int warp = uniform_warp_index();
    if (!elect_one()) return;
    KEEP_ROLLED for (int at = warp; at < stages; at += block_threads() / WARP) {
      pipeline{full(at), 1}.init(producers, releases);
    }
  }

  DEVICE void wait_until_empty() const { mbarrier_wait(empty(stage), phase ^ 1); }

  // A producer waits for the stage to be free, and says how many bytes it adds. Gives the barrier to report
  // to.
  DEVICE shared_address acquire(int bytes) const {
    wait_until_empty();
    mbarrier_arrive_expect_tx(full(stage), bytes);
    return full(stage);
  }

  DEVICE void wait_until_full() const { mbarrier_wait(full(stage), phase); }

  // For a stage that threads read with ordinary loads. Each then releases it for itself, which is no slower
  // than gathering them first, and is what racecheck can follow. The count is for each warpgroup. `peers` is
  // 1, or 2 if a pair of blocks shares it. Then every warp tells the peer too. If one spoke for a warpgroup,
  // a peer whose loads do not wait for this block could go round, and release the stage again before a
  // stalled warp here had done so once.
  static DEVICE int releases_by_all(int peers) { return WARPGROUP + (peers - 1) * WARPGROUP / WARP; }

  DEVICE void release_by_all(int at, int peers) const {
    mbarrier_arrive(empty(at));
    if (peers > 1 && thread_index() % WARP == 0)
      mbarrier_arrive_remote(in_block(empty(at), ~block_index() & 1));
  }

  // A producer's last act, if other blocks release its stages. A release that reached a block which had
  // exited would be a fault, and the cluster's barrier can overtake one.
  DEVICE void wait_for_releases() {
    KEEP_ROLLED for (int left = stages; left > 0; left--, advance()) wait_until_empty();
  }

  DEVICE void advance() {
    if (++stage == stages) {
      stage = 0;
      phase ^= 1;
    }
  }
};
