/* As test_wrappers.c, for the wrappers in streaming.cuh, counter.cuh and cluster.cuh. */
#include "probe_launch.h"

TEST(wrapper_streaming_loads, ON_GPU) {
  probe p = make_probe();
  CHECK_OK(run_probe(&p, (cuda_grid){.entry = "probe_streaming", .blocks = 1, .threads = 32}, 0, 1));
  for (int at = 0; at < 128; at++) CHECK(p.got[at] == p.given[at ^ 124]);
  for (int lane = 0; lane < 32; lane++) CHECK(p.got[128 + lane] == p.given[3 * lane]);
}

TEST(wrapper_increment_shared, ON_GPU) {
  probe p = make_probe();
  CHECK_OK(run_probe(&p, (cuda_grid){.entry = "probe_increment_shared", .blocks = 1, .threads = 128}, 0, 1));
  uint32_t counts[128] = {0};
  for (int at = 0; at < 128; at++) counts[p.given[at] % 8]++;
  CHECK(memcmp(p.got, counts, sizeof counts) == 0);
}

SM90_TEST(wrapper_sync_cluster_shared, ON_GPU) {
  probe p = make_probe();
  cuda_grid grid = {.entry = "probe_sync_cluster_shared", .blocks = 2, .threads = 64, .cluster = 2};
  CHECK_OK(run_probe(&p, grid, 0, 1));
  for (int at = 0; at < 512; at++) CHECK(p.got[at] == p.given[at ^ 256]);
}
