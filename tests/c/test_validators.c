/* The fuzzer's target, on seeded bytes. */
#include "../fuzz/validators.h"
#include "harness.h"

TEST(validators_survive_damaged_weights_and_layouts, ON_CPU) {
  enum { ROUNDS = 2000 };
  uint8_t bytes[1500];
  int accepted = 0;
  for (int round = 0; round < ROUNDS; round++) {
    for (size_t at = 0; at < sizeof bytes; at++) bytes[at] = (uint8_t)random_below(&seed, 256);
    accepted += validators_accept(context, bytes, sizeof bytes);
  }
  CHECK(accepted > ROUNDS / 5 && accepted < ROUNDS * 4 / 5);
}
