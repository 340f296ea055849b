// Meeting the other blocks of a cluster. Needs sm_90.
#pragma once

#include "cuda/device/types.cuh"

// As sync_cluster, but it orders only writes to a block's own shared memory, which spares a device-wide
// fence.
DEVICE void sync_cluster_shared() {
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster;\n"
      "barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
          : "memory");
}
