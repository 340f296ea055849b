// Block-sparse products in 16 bits on any GPU: a cp.async pipeline that feeds mma through ldmatrix. Operands
// keep their direction in shared memory. It takes any strides, at the price of copying element by element.
#include "block/tile.cuh"
#include "cuda/device/ptx/mma.cuh"
#include "cuda/device/ptx/transposed.cuh"

// WIDTH by DEPTH elements of an operand in shared memory.
template <int WIDTH, int DEPTH>
struct panel {
  static constexpr int PIECES = WIDTH * DEPTH / 8;
  shared_address start;
  run_direction runs;

  DEVICE bool is_transposed() const { return runs == ALONG_FIRST; }
  DEVICE shared_address place(int row, int k) const {
    return start + 2 * (is_transposed() ? k * (WIDTH + 8) + row : row * (DEPTH + 8) + k);
  }

  // `row_at` gives the operand's row for one of the panel's. What lies outside the operand becomes zero.
  template <class RowAt>
  DEVICE void fetch(const thin_tensor &from, int batch, int plane, int first_k, RowAt row_at) const {
    KEEP_ROLLED for (int piece = thread_index(); piece < PIECES; piece += SM80_THREADS) {
      const int own_row = is_transposed() ? piece % (WIDTH / 8) * 8 : piece / (DEPTH / 8);
      const int own_k = is_transposed() ? piece / (WIDTH / 8) : piece % (DEPTH / 8) * 8;
      const int row = row_at(own_row), k = first_k + own_k;
      const int rows_left = int(from.shape[2]) - row, k_left = int(from.shape[3]) - k;
      const int real = rows_left <= 0 || k_left <= 0 ? 0 : is_transposed() ? rows_left : k_left;
      const uint16_t *source =
          real ? address_in<f16>(from, batch, plane, row, k) : static_cast<uint16_t *>(from.data);
      if (runs != SCATTERED && (real == 0 || real >= 8)) {
        copy_async(place(own_row, own_k), source, real);
        continue;
      }
      const int64_t stride = from.strides[is_transposed() ? 2 : 3];
      packet<uint16_t, 8> elements;
      UNROLL for (int at = 0; at < 8; at++) elements.at[at] =
          at < real ? load_global(source + at * stride) : 0;
      store_shared(place(own_row, own_k), elements);
    }
  }

  // 16 by 16 elements, as mma's first operand.
  DEVICE void load(uint32_t (&to)[4], int row, int k) const {
    const int lane = thread_index() % WARP;
    row += lane / 8 % 2 * 8, k += lane / 16 * 8;
    if (is_transposed()) {
      load_matrices_transposed(to, place(row, k + lane % 8));
    } else {
      load_matrices(to, place(row + lane % 8, k));
    }
  }
};

template <class T, int BLOCK>
struct sm80_matmul_kernel {
  static constexpr int DEPTH = SM80_DEPTH(BLOCK);
  const product_params &params;
  const block_product &p = params.product;
  const int warp_j = thread_index() / WARP * 32;

  DEVICE panel<SM80_WIDTH, DEPTH> other(int step) const {
    return {shared_base() + step % SM80_STAGES * SM80_STAGE_BYTES(BLOCK), params.other_runs};
  }
  DEVICE panel<BLOCK, DEPTH> own(int step) const {
    return {other(step).start + SM80_PANEL_BYTES(SM80_WIDTH, DEPTH), params.own_runs};
  }

  DEVICE void fetch(const product_tile &tile, int step) const {
    const step_source<BLOCK, DEPTH> from(p, tile, step);
    other(step).fetch(p.other, tile.batch, tile.head, from.other_k, [&](int j) { return from.other_j(j); });
    own(step).fetch(p.own, tile.batch, from.own_plane, from.own_k, [&](int i) { return from.own_i + i; });
  }

  DEVICE void multiply(float (&sums)[2][BLOCK / 2], int step) const {
    KEEP_ROLLED for (int k = 0; k < DEPTH; k += 16) {
      uint32_t a[2][4], b[4];
      UNROLL for (int strip = 0; strip < 2; strip++) other(step).load(a[strip], warp_j + 16 * strip, k);
      UNROLL for (int i = 0; i < BLOCK; i += 16) {
        own(step).load(b, i, k);
        UNROLL for (int at = 0; at < 4; at++) {
          const int strip = at / 2, half = at % 2;
          mma<T>(reinterpret_cast<float(&)[4]>(sums[strip][i / 2 + 4 * half]), a[strip],
                 {b[half], b[half + 2]});
        }
      }
    }
  }

  DEVICE void compute(const product_tile &tile) const {
    float sums[2][BLOCK / 2];
    start_strips<T, BLOCK>(p, tile, sums);
    const int steps = tile.steps<BLOCK, DEPTH>(p);
    const bool has_work = warp_j < (p.is_sampled ? tile.line.count * BLOCK : p.out.shape[3] - tile.first_j);
    KEEP_ROLLED for (int step = 1 - SM80_STAGES; step < steps; step++) {
      wait_for_copies<SM80_STAGES - 2>();
      sync_block();
      if (step + SM80_STAGES - 1 < steps) fetch(tile, step + SM80_STAGES - 1);
      commit_copies();
      if (step >= 0 && has_work) multiply(sums, step);
    }
    UNROLL for (int strip = 0; strip < 2; strip++)
        store_strip<T, BLOCK>(params, tile, warp_j + 16 * strip, sums[strip]);
  }

  DEVICE void run() const {
    const product_task task(params, block_index());
    task.blank_spares<T>(params, thread_index(), SM80_THREADS);
    task.for_each_tile<BLOCK>(params, [&](const product_tile &tile) { compute(tile); });
  }
};

#define ONE_TYPE(T, block)                                                   \
  KERNEL(sm80_block_matmul_##block##_##T, product_params, SM80_THREADS, 1) { \
    sm80_matmul_kernel<T, block>{params}.run();                              \
  }
#define BOTH_TYPES(block) ONE_TYPE(f16, block) ONE_TYPE(bf16, block)
BOTH_TYPES(16)
BOTH_TYPES(32)
BOTH_TYPES(64)
BOTH_TYPES(128)
