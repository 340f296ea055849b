// mbarriers, which need sm_90 here. Each takes 8 bytes of shared memory. Its phase ends when all its
// arrivals, and all the bytes that they told it to expect, have come.
#pragma once

#include "cuda/ptx/types.cuh"

DEVICE void mbarrier_init(shared_address barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Must follow mbarrier_init, before the sync that lets others use the barriers.
DEVICE void fence_mbarrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

DEVICE void mbarrier_arrive(shared_address barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// `barrier` comes from in_block().
DEVICE void mbarrier_arrive_remote(shared_address barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DEVICE void mbarrier_arrive_expect_tx(shared_address barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Waits for the phase of this parity to end. On a new barrier, parity 1 has ended already.
DEVICE void mbarrier_wait(shared_address barrier, int parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

DEVICE void mbarrier_arrive_many(shared_address barrier, int count) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}

// Writes to another block's shared memory, and reports the bytes to an mbarrier there. Both come from
// in_block().
DEVICE void store_async(shared_address to, packet<uint32_t, 4> value, shared_address barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
          to),
      "r"(value.at[0]), "r"(value.at[1]), "r"(value.at[2]), "r"(value.at[3]), "r"(barrier)
      : "memory");
}
