/* Each PTX wrapper against values worked out here. The same tests run on a real card and in the simulator,
 * which is what ties the twins to the hardware. */
#include <stdio.h>

#include "probe_launch.h"

TEST(wrapper_indices, ON_GPU) {
  probe p = run_random_probe("probe_indices", 3, 64, 0);
  for (uint32_t at = 0; at < 192; at++) CHECK(p.got[at] == (3 << 16 | at / 64 << 8 | at % 64));
}

TEST(wrapper_shuffle_and_load_weight, ON_GPU) {
  probe p = run_random_probe("probe_shuffle", 1, 64, 0);
  for (int at = 0; at < 64; at++) CHECK(p.got[at] == p.given[at / 32 * 32 + at * 5 % 32]);
}

TEST(wrapper_syncs_and_shared_memory, ON_GPU) {
  probe p = run_random_probe("probe_syncs", 1, 128, 0);
  for (int at = 0; at < 128; at++) CHECK(p.got[at] == p.given[at ^ 127 ^ 32 ^ 1]);
}

TEST(wrapper_atomic_min, ON_GPU) {
  probe p = run_random_probe("probe_atomic_min", 2, 64, 0);
  CHECK(p.got[0] == 37 && p.got[1] == 0);
}

TEST(wrapper_numbers, ON_GPU) {
  probe p = make_probe();
  const float ties[] = {1 + 0x1p-11F, 1 + 0x3p-11F, 1 + 0x1p-8F, 1 + 0x3p-8F, 0x3p-25F, 65520};
  for (int at = 0; at < 64; at++)
    set(&p.in, at, at < (int)COUNT_OF(ties) ? ties[at] : 4 * random_normal(&seed));
  CHECK_OK(run_probe(&p, (cuda_grid){.entry = "probe_numbers", .blocks = 1, .threads = 32}, 0, 1));
  for (int lane = 0; lane < 32; lane++) {
    float low = get(&p.in, 2L * lane), high = get(&p.in, 2L * lane + 1);
    CHECK(half_at(p.got, 4 * lane) == float_to_f16(low) &&
          half_at(p.got, 4 * lane + 1) == float_to_f16(high));
    CHECK(half_at(p.got, 4 * lane + 2) == float_to_bf16(low) &&
          half_at(p.got, 4 * lane + 3) == float_to_bf16(high));
    int64_t results = 64 + 4 * lane;
    CHECK(get(&p.out, results) == f16_to_float(float_to_f16(low)));
    CHECK(get(&p.out, results + 1) == bf16_to_float(float_to_bf16(low)));
    CHECK(fabs(get(&p.out, results + 2) / exp2((double)low) - 1) < 0x1p-21);
    CHECK(fabs(get(&p.out, results + 3) * (double)low - 1) < 0x1p-21);
  }
}

TEST(wrapper_pick_bytes, ON_GPU) {
  probe p = run_random_probe("probe_pick_bytes", 1, 64, 0);
  for (int64_t at = 0; at < 256; at++) {
    const uint32_t *given = &p.given[at / 4 * 4];
    CHECK(((uint8_t *)p.got)[at] == ((const uint8_t *)given)[given[2] >> at % 4 * 4 & 7]);
  }
}

TEST(wrapper_copy_async, ON_GPU) {
  probe p = run_random_probe("probe_copy_async", 1, 32, 0);
  for (int at = 0; at < 256; at++) CHECK(p.got[at] == (at >= 128 && at / 4 % 2 ? 0 : p.given[at]));
}

TEST(wrapper_load_matrices, ON_GPU) {
  probe p = run_random_probe("probe_load_matrices", 1, 32, 0);
  for (int at = 0; at < 128; at++) {
    int lane = at / 4, matrix = at % 4, row = 31 - (8 * matrix + lane / 4);
    CHECK(p.got[at] == p.given[4 * row + lane % 4]);
  }
}

SM90_TEST(wrapper_store_matrices_transposed, ON_GPU) {
  probe p = run_random_probe("probe_store_matrices", 1, 32, 0);
  for (int at = 0; at < 256; at++) {
    int lane = at / 8, matrix = at / 2 % 4, row = lane / 4, column = lane % 4 * 2 + at % 2;
    CHECK(half_at(p.got, 8 * (31 - (8 * matrix + column)) + row) == half_at(p.given, at));
  }
}

SM90_TEST(wrapper_elect_and_registers, ON_GPU) {
  probe p = run_random_probe("probe_elect_and_registers", 1, 384, 0);
  for (int warp = 0; warp < 12; warp++) {
    uint32_t elected = 0;
    for (int lane = 0; lane < 32; lane++) elected += p.got[32 * warp + lane];
    CHECK(elected == 1);
  }
}

SM90_TEST(wrapper_dependent_launch, ON_GPU) {
  probe p = make_probe();
  CHECK_OK(run_probe(
      &p, (cuda_grid){.entry = "probe_dependent", .blocks = 1, .threads = 32, .dependent = true}, 0, 101));
  for (int at = 0; at < 32; at++) CHECK(p.got[at] == 100);
}

SM90_TEST(wrapper_cluster_memory_and_barriers, ON_GPU) {
  probe p = run_random_probe("probe_cluster", 2, 32, 2);
  for (int at = 0; at < 256; at++) CHECK(p.got[at] == p.given[at ^ 128]);
}

SM90_TEST(wrapper_store_async, ON_GPU) {
  probe p = run_random_probe("probe_store_async", 2, 32, 2);
  for (int at = 0; at < 256; at++) CHECK(p.got[at] == p.given[at ^ 128]);
}

SM90_TEST(wrapper_bulk_load, ON_GPU) {
  probe p = run_random_probe("probe_bulk", 1, 32, 1);
  for (int at = 0; at < 64; at++) CHECK(p.got[at] == p.given[at]);
}

/* Where element (row, column) of a swizzled tile lies, in elements. */
static int in_swizzled_tile(int row, int column) { return swizzle(64 * row + column, 128); }

SM90_TEST(wrapper_tensor_load_swizzles_and_fills_with_zeros, ON_GPU) {
  probe p = run_random_probe("probe_tensor_load", 2, 32, 2);
  for (int at = 0; at < 2 * 3 * 512; at++) {
    int rank = at / 1536, box = at / 512 % 3, row = (box ? 4 * box : rank) + at / 64 % 8,
        column = 24 + at % 64;
    bool inside = row < MAPPED_ROWS && column < MAPPED_COLUMNS;
    CHECK(half_at(p.got, in_swizzled_tile(at / 64, at % 64)) ==
          (inside ? half_at(p.given, row * MAPPED_PITCH + column) : 0));
  }
}

SM90_TEST(wrapper_tensor_store_swizzles_and_clips, ON_GPU) {
  probe p = run_random_probe("probe_tensor_store", 1, 32, 0);
  for (int at = 0; at < 2 * PROBE_WORDS; at++) {
    int row = at / MAPPED_PITCH, column = at % MAPPED_PITCH;
    bool stored = row >= 4 && row < MAPPED_ROWS && column >= 24 && column < MAPPED_COLUMNS;
    CHECK(half_at(p.got, at) == (stored ? half_at(p.given, in_swizzled_tile(row - 4, column - 24)) : 0xFFFF));
  }
}

/* A product of small whole numbers, which every unit computes exactly. */
typedef struct {
  thin_dtype dtype;
  float kept[64][16], a[64][32], b[PROBE_WIDTH][32];
  uint32_t metadata[128];
} product;

static const int variants[] = {0, 1, 2, 3, 6, 7};

static const product *make_product(int variant) {
  static const int nibbles[] = {0x4, 0x8, 0x9, 0xC, 0xD, 0xE};
  product *made = host_memory(sizeof *made);
  describe_case("variant %d", variant);
  made->dtype = variant & PRODUCT_BF16 ? THIN_BF16 : THIN_F16;
  for (int at = 0; at < PROBE_WIDTH * 32; at++)
    made->b[at / 32][at % 32] = (float)random_below(&seed, 15) - 7;
  for (int row = 0; row < 64; row++) {
    for (int group = 0; group < 8; group++) {
      int nibble = nibbles[random_below(&seed, 6)];
      int thread = row / 16 * 32 + row % 8 * 4 + (variant & PRODUCT_SELECTOR ? 2 : 0) + group / 4;
      made->metadata[thread] |= (uint32_t)nibble << (row / 8 % 2 * 16 + group % 4 * 4);
      for (int at = 2 * group; at < 2 * group + 2; at++) {
        int depth = variant & PRODUCT_SPARSE ? 4 * group + (nibble >> at % 2 * 2 & 3) : at;
        made->a[row][depth] = made->kept[row][at] = (float)random_below(&seed, 15) - 7;
      }
    }
  }
  return made;
}

/* Each thread holds `count` sums, which started as 1. */
static void check_sums(const probe *p, const product *operands, int threads, int count) {
  for (int at = 0; at < threads * count; at++) {
    const int row = row_of_sum(at / count, at % count), column = column_of_sum(at / count, at % count);
    float expected = 1;
    for (int depth = 0; depth < 32; depth++) expected += operands->a[row][depth] * operands->b[column][depth];
    CHECK(get(&p->out, at) == expected);
  }
}

TEST(wrapper_mma_dense_and_sparse, ON_GPU) {
  for (size_t each = 0; each < COUNT_OF(variants); each++) {
    const product *operands = make_product(variants[each]);
    probe p = make_probe();
    for (int at = 0; at < 256; at++) {
      int g = at / 32, t = at / 8 % 4, word = at / 2 % 4;
      store_float(p.given, operands->dtype, at,
                  operands->kept[g + word % 2 * 8][word / 2 * 8 + 2 * t + at % 2]);
      store_float(p.given, operands->dtype, 256 + at, operands->b[g][8 * word + 2 * t + at % 2]);
    }
    memcpy(p.given + 256, operands->metadata, sizeof operands->metadata);
    CHECK_OK(run_probe(&p, (cuda_grid){.entry = "probe_mma", .blocks = 1, .threads = 32}, variants[each], 1));
    check_sums(&p, operands, 32, 4);
  }
}

SM90_TEST(wrapper_wgmma_dense_and_sparse, ON_GPU) {
  for (size_t each = 0; each < COUNT_OF(variants); each++) {
    const product *operands = make_product(variants[each]);
    probe p = make_probe();
    for (int at = 0; at < PROBE_WIDTH * 32; at++) {
      store_float(p.given, operands->dtype, in_swizzled_tile(at / 32, 32 + at % 32),
                  operands->b[at / 32][at % 32]);
    }
    for (int at = 0; at < 64 * 16; at++) {
      int row = at / 16, k = at % 16;
      store_float(p.given, operands->dtype,
                  PROBE_WIDTH * 64 + row / 8 * 128 + k / 8 * 64 + row % 8 * 8 + k % 8,
                  operands->kept[row][k]);
    }
    memcpy(&p.given[PROBE_WIDTH * 32 + 512], operands->metadata, sizeof operands->metadata);
    char entry[32];
    snprintf(entry, sizeof entry, "probe_wgmma_%d", variants[each]);
    CHECK_OK(run_probe(&p, (cuda_grid){.entry = entry, .blocks = 1, .threads = 128}, 0, 1));
    check_sums(&p, operands, 128, PROBE_WIDTH / 2);
  }
}
