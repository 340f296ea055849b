/* As test_wrappers.c, for streaming.cuh, counter.cuh, vote.cuh and transposed loads. */
#include "probe_launch.h"

TEST(wrapper_streaming_loads, ON_GPU) {
  probe p = run_random_probe("probe_streaming", 1, 32, 0);
  for (int at = 0; at < 128; at++) CHECK(p.got[at] == p.given[at ^ 124]);
  for (int lane = 0; lane < 32; lane++) CHECK(p.got[128 + lane] == p.given[3 * lane]);
}

TEST(wrapper_increment_shared, ON_GPU) {
  probe p = run_random_probe("probe_increment_shared", 1, 128, 0);
  uint32_t counts[128] = {0};
  for (int at = 0; at < 128; at++) counts[p.given[at] % 8]++;
  CHECK(memcmp(p.got, counts, sizeof counts) == 0);
}

TEST(wrapper_vote, ON_GPU) {
  probe p = run_random_probe("probe_vote", 1, 64, 0);
  for (uint32_t at = 0; at < 64; at++) {
    for (int lane = 0; lane < 32; lane++)
      CHECK((p.got[at] >> lane & 1) == (p.given[at / 32 * 32 + lane] % 3 == 0));
    CHECK(p.got[64 + at] == at % 32);
    CHECK(p.got[128 + at] == p.got[at]);
    CHECK(p.got[192 + at] == (uint32_t)__builtin_popcount(p.given[at]));
  }
}

TEST(wrapper_load_matrices_transposed, ON_GPU) {
  probe p = run_random_probe("probe_load_matrices_transposed", 1, 32, 0);
  for (int at = 0; at < 256; at++) {
    int lane = at / 8, matrix = at / 2 % 4, row = 8 * matrix + lane % 4 * 2 + at % 2, column = lane / 4;
    CHECK(half_at(p.got, at) == half_at(p.given, 8 * row + column));
  }
}
