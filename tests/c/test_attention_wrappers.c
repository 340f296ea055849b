/* The instructions that only attention uses. */
#include "probe_launch.h"

TEST(wrapper_or_shared, ON_GPU) {
  probe p = run_random_probe("probe_or_shared", 1, 128, 0);
  uint32_t words[128] = {0};
  for (int at = 0; at < 128; at++) words[p.given[at] % 8] |= 1U << p.given[at] / 8 % 32;
  CHECK(memcmp(p.got, words, sizeof words) == 0);
}
