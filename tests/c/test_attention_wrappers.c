/* As test_wrappers.c, for the instructions that only attention uses. */
#include "probe_launch.h"

SM90_TEST(wrapper_turns, ON_GPU) {
  probe p = run_random_probe("probe_turns", 1, 64, 0);
  uint64_t seen = 0;
  for (int at = 0; at < 64; at++) {
    int64_t least = INT32_MAX;
    for (int lane = 0; lane < 32; lane++) least = smaller(least, (int32_t)p.given[at / 32 * 32 + lane]);
    CHECK((int32_t)p.got[at] == least);
    seen |= UINT64_C(1) << (p.got[64 + at] + 1) % 64; /* the counter starts at -1 */
  }
  CHECK(seen == UINT64_MAX && p.got[128] == 63);
}

SM90_TEST(wrapper_wgmma_chained, ON_GPU) {
  for (int variant = 0; variant < 3; variant++) {
    describe_case("variant %d", variant);
    probe p = make_probe();
    for (int at = 0; at < 2048; at++) store_float(p.given, THIN_F16, at, (float)random_below(&seed, 15) - 7);
    CHECK_OK(
        run_probe(&p, (cuda_grid){.entry = "probe_wgmma_chained", .blocks = 1, .threads = 128}, variant, 1));
    for (int at = 0; at < 2048; at++) {
      const int thread = at / 16, group = at / 2 % 8;
      const int row = thread / 32 * 16 + thread % 32 / 4 + group % 2 * 8,
                column = 8 * group + thread % 4 * 2 + at % 2;
      float expected = 0;
      for (int k = 0; k < 16; k++)
        expected += 2 * load_float(p.given, THIN_F16, 16 * row + k) *
                    load_float(p.given, THIN_F16, 1024 + 16 * column + k);
      CHECK(bits_to_float(p.got[at]) == expected);
    }
  }
}

SM90_TEST(wrapper_or_shared, ON_GPU) {
  probe p = run_random_probe("probe_or_shared", 1, 128, 0);
  uint32_t words[128] = {0};
  for (int at = 0; at < 128; at++) words[p.given[at] % 8] |= 1U << p.given[at] / 8 % 32;
  CHECK(memcmp(p.got, words, sizeof words) == 0);
}

SM90_TEST(wrapper_arrive_many, ON_GPU) {
  probe p = run_random_probe("probe_arrive_many", 1, 64, 0);
  CHECK(p.got[0] == p.given[0]);
}
