/* As test_wrappers.c, for streaming.cuh, counter.cuh, cluster.cuh, vote.cuh and transposed.cuh. */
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

TEST(wrapper_vote, ON_GPU) {
  probe p = make_probe();
  CHECK_OK(run_probe(&p, (cuda_grid){.entry = "probe_vote", .blocks = 1, .threads = 64}, 0, 1));
  for (uint32_t at = 0; at < 64; at++) {
    for (int lane = 0; lane < 32; lane++)
      CHECK((p.got[at] >> lane & 1) == (p.given[at / 32 * 32 + lane] % 3 == 0));
    CHECK(p.got[64 + at] == at % 32);
  }
}

TEST(wrapper_load_matrices_transposed, ON_GPU) {
  probe p = make_probe();
  cuda_grid grid = {.entry = "probe_load_matrices_transposed", .blocks = 1, .threads = 32};
  CHECK_OK(run_probe(&p, grid, 0, 1));
  for (int at = 0; at < 256; at++) {
    int lane = at / 8, matrix = at / 2 % 4, row = 8 * matrix + lane % 4 * 2 + at % 2, column = lane / 4;
    CHECK((uint16_t)(p.got[at / 2] >> at % 2 * 16) ==
          (uint16_t)(p.given[4 * row + column / 2] >> column % 2 * 16));
  }
}
