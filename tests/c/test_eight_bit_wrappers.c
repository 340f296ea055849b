/* As test_wrappers.c, for eight_bit.cuh. */
#include "eight_bit_cases.h"
#include "eight_bit_probes.h"
#include "probe_launch.h"
#include "quantize/eight_bit.h"

static probe run_on_numbers(const char *entry) {
  probe p = make_probe();
  for (int at = 0; at < 256; at++)
    set(&p.in, at,
        at % 2 ? (float)at / 2 - 64
               : fmaxf(-127, fminf(127, 30 * random_normal(&seed))) / (at % 8 ? 1 : 2000));
  CHECK_OK(run_probe(&p, (cuda_grid){.entry = entry, .blocks = 1, .threads = 64}, 0, 1));
  return p;
}

TEST(wrapper_byte_numbers, ON_GPU) {
  probe p = run_on_numbers("probe_byte_numbers");
  for (int64_t at = 0; at < 256; at++) {
    const uint32_t *results = &p.got[at / 4 * 8];
    double expected = nearest_value(get(&p.in, at), THIN_I8);
    CHECK((int8_t)(results[0] >> at % 4 * 8) == expected);
    CHECK((int16_t)(results[1 + at / 2 % 2] >> at % 2 * 16) == expected);
    int64_t steps = at / 4 * (1 + at % 2);
    CHECK(f16_to_float((uint16_t)(results[3] >> at % 2 * 16)) == 2 + (float)steps / 512);
    CHECK(bf16_to_float((uint16_t)(results[4] >> at % 2 * 16)) == 2 + (float)steps / 64);
  }
}

SM90_TEST(wrapper_round_to_e4m3, ON_GPU) {
  probe p = run_on_numbers("probe_round_to_e4m3");
  for (int at = 0; at < 256; at++)
    CHECK(value_of(((uint8_t *)p.got)[at], THIN_F8_E4M3) == nearest_value(get(&p.in, at), THIN_F8_E4M3));
}

static double number_at(const probe *p, int byte, thin_dtype dtype) {
  return dtype == THIN_BF16 ? load_float(p->in.host + byte, dtype, 0)
                            : value_of((uint8_t)p->in.host[byte], dtype);
}

/* bf16 stands for the 16-bit product with selector 1. */
static void check_product(const char *entry, thin_dtype dtype) {
  static const uint32_t nibbles[] = {0x4, 0x8, 0x9, 0xC, 0xD, 0xE};
  probe p = make_probe();
  int bytes = dtype_bytes(dtype);
  for (int at = 0; at < METADATA_AT / bytes; at++) {
    float small = (float)random_below(&seed, 15) - 7;
    if (dtype == THIN_BF16) store_float(p.given, dtype, at, small);
    if (dtype == THIN_F8_E4M3) p.in.host[at] = (char)float_to_e4m3(small);
  }
  uint32_t *metadata = p.given + METADATA_AT / 4;
  for (int at = 0; at < 8 * 128; at++)
    metadata[at / 8] = metadata[at / 8] << 4 | nibbles[random_below(&seed, 6)];
  describe_case("%s", entry);
  CHECK_OK(run_probe(&p, (cuda_grid){.entry = entry, .blocks = 1, .threads = 128}, 0, 1));

  for (int at = 0; at < 64 * PROBE_WIDTH; at++) {
    int thread = at / 16, half = at / 2 % 2, quad = thread / 4 * 4;
    int row = row_of_sum(thread, at % 16), column = column_of_sum(thread, at % 16);
    double sum = FIRST_SUM;
    for (int kept = 0; kept < 32 / bytes; kept++) {
      uint32_t position = bytes == 1 ? metadata[quad + kept / 16 * 2 + half] >> kept % 16 * 2
                                     : metadata[quad + 2 + kept / 8] >> (16 * half + kept % 8 * 2);
      int k = kept / 2 * 4 + (int)(position & 3);
      sum +=
          number_at(&p, a_byte(row, kept * bytes), dtype) * number_at(&p, b_byte(column, k * bytes), dtype);
    }
    CHECK(get(&p.out, at) == sum);
  }
}

TEST(wrapper_mma_int8, ON_GPU) { check_product("probe_mma_int8", THIN_I8); }
SM90_TEST(wrapper_wgmma_int8, ON_GPU) { check_product("probe_wgmma_int8", THIN_I8); }
SM90_TEST(wrapper_wgmma_e4m3, ON_GPU) { check_product("probe_wgmma_e4m3", THIN_F8_E4M3); }
SM90_TEST(wrapper_wgmma_held, ON_GPU) { check_product("probe_wgmma_held", THIN_BF16); }
