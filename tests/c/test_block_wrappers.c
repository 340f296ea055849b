/* As test_wrappers.c, for stack.cuh, transpose.cuh and wgmma.cuh. */
#include "cuda/host/stack.h"
#include "probe_launch.h"

SM90_TEST(wrapper_store_and_transpose_matrices, ON_GPU) {
  probe p = run_random_probe("probe_matrices", 1, 32, 0);
  for (int at = 0; at < 128; at++) {
    const int lane = at / 4, matrix = at % 4;
    CHECK(p.got[4 * (31 - 8 * matrix - lane / 4) + lane % 4] == p.given[at]);
  }
  for (int at = 0; at < 64; at++) {
    const int row = at / 8, column = at % 8;
    CHECK(half_at(p.got + 128, at) == half_at(p.given, 8 * (4 * column + row / 2) + row % 2));
  }
}

/* As 2 by 2 matrices, 2000 and 800 elements apart. The variant is the bytes of a box. */
static thin_status map_as_stack(tensor_map *map, const test_tensor *buffer, int variant) {
  const thin_tensor stack = {
      buffer->device, THIN_F16, 4, {2, 2, MAPPED_ROWS, MAPPED_COLUMNS}, {2000, 800, MAPPED_PITCH, 1}};
  return cuda_map_stack(map, &stack, BOX_ROWS, variant / (2 * BOX_ROWS));
}

static probe run_stack_probe(cuda_grid grid, int columns) {
  probe p = make_probe();
  CHECK_OK(launch_probe(&p, grid, 2 * BOX_ROWS * columns, 1, map_as_stack));
  return p;
}

SM90_TEST(wrapper_stack_store, ON_GPU) {
  probe p = run_stack_probe((cuda_grid){.entry = "probe_stack_store", .blocks = 1, .threads = 64}, 64);
  for (int at = 0; at < 2 * PROBE_WORDS; at++) {
    const int row = (at - 2800) / MAPPED_PITCH, column = (at - 2800) % MAPPED_PITCH;
    const bool is_written = row >= 3 && row < MAPPED_ROWS && column >= 16 && column < MAPPED_COLUMNS;
    CHECK(half_at(p.got, at) ==
          (is_written ? half_at(p.given, swizzle((row - 3) * 64 + column - 16, 128)) : 0xFFFF));
  }
}

SM90_TEST(wrapper_stack_loads, ON_GPU) {
  for (int columns = 16; columns <= 64; columns *= 2) {
    probe p = run_stack_probe((cuda_grid){"probe_stack", 2, 32, .cluster = 2}, columns);
    for (int box = 0; box < 6; box++) {
      const int start = box % 3 ? 2000 + 800 * (box % 3 - 1) : 800 * (box / 3);
      for (int at = 0; at < BOX_ROWS * columns; at++) {
        const int row = 3 + at / columns, column = 16 + at % columns;
        const bool is_inside = row < MAPPED_ROWS && column < MAPPED_COLUMNS;
        CHECK(half_at(p.got, 512 * box + swizzle(at, 2 * columns)) ==
              (is_inside ? half_at(p.given, start + row * MAPPED_PITCH + column) : 0));
      }
    }
  }
}

SM90_TEST(wrapper_wgmma_transposed, ON_GPU) {
  for (int width = 16; width <= 64; width *= 2) {
    probe p = make_probe();
    float values[2][64][16]; /* small whole numbers, so that the sums are exact */
    for (int at = 0; at < 2 * 64 * 16; at++) {
      const int operand = at / 1024, row = at / 16 % 64, k = at % 16;
      values[operand][row][k] = (float)(random_below(&seed, 17) - 8);
      store_float(p.given, THIN_F16,
                  2048 * operand + swizzle((row / width * 16 + k) * width + row % width, 2 * width),
                  values[operand][row][k]);
    }
    CHECK_OK(run_probe(&p, (cuda_grid){.entry = "probe_wgmma_transposed", .blocks = 1, .threads = 128},
                       2 * width, 1));
    for (int at = 0; at < 64 * PROBE_WIDTH; at++) {
      const int thread = at / (PROBE_WIDTH / 2), own = at % (PROBE_WIDTH / 2);
      const int m = row_of_sum(thread, own), n = column_of_sum(thread, own);
      float sum = 0;
      for (int k = 0; k < 16; k++) sum += values[0][m][k] * values[1][n][k];
      CHECK(get(&p.out, at) == sum);
    }
  }
}
