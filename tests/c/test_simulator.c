/* The simulator is strict where hardware is silent. */
#include "cuda/host/driver.h"
#include "probe_launch.h"

static const cuda_grid one_block = {.entry = "probe_misuse", .blocks = 1, .threads = 64};

static void check_rejected(cuda_grid grid, misuse mistake, const char *words) {
  probe p = make_probe();
  CHECK_REFUSED(run_probe(&p, grid, (int)mistake, 1), THIN_DEVICE_ERROR, words);
}

SM90_TEST(simulator_says_who_waits_on_what, ON_SIMULATOR) {
  check_rejected(one_block, MISUSE_DEADLOCK,
                 "deadlock:\n  block 0, threads 0-31 wait on mbarrier 0x43f8\n  block 0, threads 32-63 wait "
                 "on barrier 0x3");
}

SM90_TEST(simulator_rejects_misuse, ON_SIMULATOR) {
  check_rejected(one_block, MISUSE_MISALIGNED_SHARED, "is not aligned to 16 bytes");
  check_rejected(one_block, MISUSE_SHARED_OVERRUN, "lie outside the block's 16384");
  check_rejected(one_block, MISUSE_GLOBAL_OVERRUN, "outside every allocation");
  check_rejected(one_block, MISUSE_BAD_METADATA, "invalid 2:4 metadata 0x0 in row 0, group 1");
  check_rejected(one_block, MISUSE_UNPUBLISHED_WRITE, "did not call publish_shared_writes");
  check_rejected(one_block, MISUSE_UNFINISHED_STORE, "may still read shared memory");
  cuda_grid grid = one_block;
  grid.dependent = true;
  check_rejected(grid, MISUSE_EARLY_READ, "before wait_for_previous_kernel");
  grid.blocks = grid.cluster = 2;
  check_rejected(grid, MISUSE_EXITED_BLOCK, "in a block that has exited");
}

SM90_TEST(simulator_poisons_what_was_not_waited_for, ON_SIMULATOR) {
  probe p = make_probe();
  memset(p.got, 0, p.out.bytes);
  upload(&p.out);
  CHECK_OK(run_probe(&p, one_block, MISUSE_MISSING_WAITS, 1));
  CHECK(p.got[0] == UINT32_MAX && p.got[1] == UINT32_MAX && p.got[2] == UINT32_MAX);
}

SM90_TEST(simulator_varies_the_order_of_warps, ON_SIMULATOR) {
  probe p = make_probe();
  unsigned last_warps = 0;
  for (int round = 0; round < 32; round++) {
    CHECK_OK(run_probe(&p, one_block, MISUSE_RACE, 1));
    last_warps |= 1U << p.got[0] / 32;
  }
  CHECK(last_warps == 3);
}

TEST(simulator_rejects_launches_past_the_limits, ON_SIMULATOR) {
  const cuda_grid good = {.entry = "probe_indices", .blocks = 9, .threads = 64};
  cuda_grid grid = good;
  grid.shared_bytes = context->cuda->shared_bytes + 1;
  check_rejected(grid, 0, "too much shared memory");
  grid = good;
  grid.threads = 96;
  check_rejected(grid, 0, "launch bounds");
  grid = good;
  grid.cluster = 9;
  check_rejected(grid, 0, context_runs(context, TARGET_SM90) ? "the cluster is too large" : "need sm_90");
}

SM90_TEST(simulator_rejects_tensor_maps_that_the_driver_would, ON_SIMULATOR) {
  thin_tensor good = thin_matrix(device_memory(4096), THIN_F16, 4, 64), odd_pitch = good, odd_start = good;
  odd_pitch.strides[0] = 68;
  odd_start.data = (char *)good.data + 8;
  tensor_map map;
  bool switched;
  CHECK_REFUSED(cuda_map_matrix(&map, &good, 8), THIN_DEVICE_ERROR, "no context is current");
  CHECK_OK(cuda_enter(context->cuda, &switched));
  CHECK_REFUSED(cuda_map_matrix(&map, &odd_pitch, 8), THIN_DEVICE_ERROR, "multiple of 16");
  CHECK_REFUSED(cuda_map_matrix(&map, &odd_start, 8), THIN_DEVICE_ERROR, "misaligned");
  CHECK_REFUSED(cuda_map_matrix(&map, &good, 264), THIN_DEVICE_ERROR, "from 1 to 256");
  cuda_leave(switched);
}
