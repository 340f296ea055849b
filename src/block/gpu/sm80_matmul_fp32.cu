// Block-sparse products in true fp32, by ordinary multiply-adds. It takes any strides. The tile and the
// warps' shares are those of sm80_matmul.cu. Shared memory is one stage: a panel of `other`, and then one of
// `own`.
#include "block/gpu/sm80_epilogue.cuh"

// WIDTH by FP32_DEPTH elements of an operand, which lie in shared memory as [k][row].
template <int WIDTH>
struct fp32_panel {
  static constexpr int PASSES = WIDTH * FP32_DEPTH / SM80_THREADS;
  shared_address start;

  DEVICE shared_address place(int row, int k) const { return start + 4 * (k * (WIDTH + FP32_PADDING) + row); }

  // Neighbouring threads read along whichever axis is contiguous. What lies outside the operand becomes zero.
  template <class RowAt>
  DEVICE void fetch(const thin_tensor &from, int batch, int plane, int first_k, RowAt row_at) const {
    constexpr int TOGETHER = PASSES < 4 ? PASSES : 4;
    const bool along_rows = from.strides[2] == 1;
    const int rows = int(from.shape[2]), depth = int(from.shape[3]);
    auto row_of = [&](unsigned at) { return int(along_rows ? at % WIDTH : at / FP32_DEPTH); };
    auto k_of = [&](unsigned at) { return int(along_rows ? at / WIDTH : at % FP32_DEPTH); };
    KEEP_ROLLED for (int first = thread_index(); first < WIDTH * FP32_DEPTH;
                     first += TOGETHER * SM80_THREADS) {
      float values[TOGETHER];
      UNROLL for (int pass = 0; pass < TOGETHER; pass++) {
        const int at = first + pass * SM80_THREADS, row = row_at(row_of(at)), k = first_k + k_of(at);
        values[pass] =
            row < rows && k < depth ? load_global(address_in<float>(from, batch, plane, row, k)) : 0;
      }
      UNROLL for (int pass = 0; pass < TOGETHER; pass++) {
        const int at = first + pass * SM80_THREADS;
        store_shared(place(row_of(at), k_of(at)), values[pass]);
      }
    }
  }
};

template <int BLOCK>
DEVICE void compute_fp32_tile(const product_params &params, const product_tile &tile) {
  const block_product &p = params.product;
  const fp32_panel<SM80_WIDTH> other = {shared_base()};
  const fp32_panel<BLOCK> own = {other.place(0, FP32_DEPTH)};
  const int warp_j = thread_index() / WARP * 32, g = thread_index() % WARP / 4, t = thread_index() % 4;
  float acc[2][BLOCK / 2];
  init_acc<float, BLOCK>(p, tile, acc);
  KEEP_ROLLED for (int step = 0; step < tile.steps<BLOCK, FP32_DEPTH>(p); step++) {
    const step_source from = tile.source_of<BLOCK, FP32_DEPTH>(p, step);
    sync_block();
    other.fetch(p.other, tile.batch, tile.head, from.other_k,
                [&](int j) { return tile.other_j<BLOCK>(p, j); });
    own.fetch(p.own, tile.batch, from.own_plane, from.own_k, [&](int i) { return tile.own_i<BLOCK>(p, i); });
    sync_block();
    KEEP_ROLLED for (int k = 0; k < FP32_DEPTH; k++) {
      float a[4];
      UNROLL for (int at = 0; at < 4; at++) a[at] = load_shared<float>(other.place(warp_j + 8 * at + g, k));
      UNROLL for (int i = 0; i < BLOCK; i += 8) {
        const auto b = load_shared<packet<float, 2>>(own.place(i + 2 * t, k));
        UNROLL for (int at = 0; at < 8; at++) acc[at / 4][i / 2 + at % 4] += a[at / 2] * b.at[at % 2];
      }
    }
  }
  store_warp_tiles<float, BLOCK>(params, tile, warp_j, acc);
}

#define FP32_KERNEL(block)                                                                                \
  KERNEL(sm80_block_matmul_##block##_f32, product_params, SM80_THREADS, 1) {                              \
    const product_task task(params, block_index());                                                       \
    task.blank_spares<float>(params, thread_index(), SM80_THREADS);                                       \
    task.for_each_tile<block>(params,                                                                     \
                              [&](const product_tile &tile) { compute_fp32_tile<block>(params, tile); }); \
  }
FP32_KERNEL(16)
FP32_KERNEL(32)
FP32_KERNEL(64)
FP32_KERNEL(128)
