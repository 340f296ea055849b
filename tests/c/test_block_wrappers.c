/* As test_wrappers.c, for stack.cuh, transpose.cuh and wgmma_oriented.cuh. */
#include "cuda/stack.h"
#include "probe_launch.h"

static uint16_t half_at(const uint32_t *words, int at) { return (uint16_t)(words[at / 2] >> at % 2 * 16); }

/* Where a 16-bit element lies once rows of this many bytes have been swizzled. */
static int swizzle(int element, int row_bytes) { return element ^ (element / 64 % (row_bytes / 16)) * 8; }

SM90_TEST(wrapper_store_and_transpose_matrices, ON_GPU) {
  probe p = make_probe();
  CHECK_OK(run_probe(&p, (cuda_grid){.entry = "probe_matrices", .blocks = 1, .threads = 32}, 0, 1));
  for (int at = 0; at < 128; at++) {
    const int lane = at / 4, matrix = at % 4;
    CHECK(p.got[4 * (31 - 8 * matrix - lane / 4) + lane % 4] == p.given[at]);
  }
  for (int at = 0; at < 64; at++) {
    const int row = at / 8, column = at % 8;
    CHECK(half_at(p.got + 128, at) == half_at(p.given, 8 * (4 * column + row / 2) + row % 2));
  }
}

/* Both buffers are mapped as 2 by 2 matrices, 2000 and 800 elements apart. */
static void run_stack_probe(const probe *p, cuda_grid grid, int columns, int variant) {
  upload(&p->in);
  thin_tensor stack = {
      p->in.device, THIN_F16, 4, {2, 2, MAPPED_ROWS, MAPPED_COLUMNS}, {2000, 800, MAPPED_PITCH, 1}};
  probe_params params = {.in = p->in.view.data, .out = p->out.view.data, .variant = variant};
  grid.shared_bytes = PROBE_SHARED_BYTES;
  bool switched;
  CHECK_OK(cuda_enter(context->cuda, &switched));
  thin_status status = cuda_map_stack(&params.in_map, &stack, BOX_ROWS, columns);
  stack.data = p->out.device;
  if (status == THIN_OK) status = cuda_map_stack(&params.out_map, &stack, BOX_ROWS, columns);
  if (status == THIN_OK) status = cuda_launch(&(kernel_job){.context = context}, &grid, &params);
  cuda_leave(switched);
  CHECK_OK(status);
  download(&p->out);
}

SM90_TEST(wrapper_stack_store, ON_GPU) {
  probe p = make_probe();
  run_stack_probe(&p, (cuda_grid){.entry = "probe_stack_store", .blocks = 1, .threads = 64}, 64, 0);
  for (int at = 0; at < 2 * PROBE_WORDS; at++) {
    const int row = (at - 2800) / MAPPED_PITCH, column = (at - 2800) % MAPPED_PITCH;
    const bool is_written = row >= 3 && row < MAPPED_ROWS && column >= 16 && column < MAPPED_COLUMNS;
    CHECK(half_at(p.got, at) ==
          (is_written ? half_at(p.given, swizzle((row - 3) * 64 + column - 16, 128)) : 0xFFFF));
  }
}

SM90_TEST(wrapper_stack_loads, ON_GPU) {
  for (int columns = 16; columns <= 64; columns *= 2) {
    probe p = make_probe();
    run_stack_probe(&p, (cuda_grid){"probe_stack", 2, 32, .cluster = 2}, columns, 2 * BOX_ROWS * columns);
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
      const int m = thread / 32 * 16 + thread % 32 / 4 + own / 2 % 2 * 8,
                n = own / 4 * 8 + thread % 4 * 2 + own % 2;
      float sum = 0;
      for (int k = 0; k < 16; k++) sum += values[0][m][k] * values[1][n][k];
      CHECK(get(&p.out, at) == sum);
    }
  }
}
