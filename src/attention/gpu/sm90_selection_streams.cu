// A selection's products with wgmma. A tile is [SIZE / 64][KEYS][128 bytes], swizzled. A block is one
// warpgroup, and waits for each product, so it is the other blocks of an SM that overlap its softmax.
#include "attention/gpu/selection_streams.cuh"

template <class T, int SIZE_>
struct sm90_stream_products {
  static constexpr int SIZE = SIZE_, KEYS = STREAM_KEYS(SIZE), ROW_BYTES = 128,
                       PANEL_BYTES = KEYS * ROW_BYTES, TILE_BYTES = SIZE / 64 * PANEL_BYTES;

  static DEVICE shared_address piece_of(shared_address tile, int row, int piece) {
    return tile + piece / 8 * PANEL_BYTES + swizzled(row, piece % 8);
  }

  static DEVICE void publish_copies() { fence_proxy_async(); }

  static DEVICE void score(float (&scores)[KEYS / 2], uint32_t (&q)[SIZE / 16][4], shared_address tile,
                           int first_key) {
    // This changes no bit. sm90_pipeline.cuh says why ptxas needs it.
    UNROLL for (int k = 0; k < SIZE / 16; k++) q[k][0] |= first_key >> 30;
    pin_registers(q);
    wgmma_fence();
    const uint64_t keys = swizzled_descriptor(tile);
    wgmma_rs<T, false, true>(scores, q[0], keys);
    UNROLL for (int k = 1; k < SIZE / 16; k++)
        wgmma_rs<T, false>(scores, q[k], advance_descriptor(keys, k / 4 * PANEL_BYTES + k % 4 * 32));
    wgmma_commit();
    wgmma_wait<0>();
    pin_registers(scores);
  }

  static DEVICE void add_values(float (&acc)[SIZE / 2], const float (&probs)[KEYS / 2], shared_address tile) {
    const uint64_t values = core_matrix_descriptor(tile, PANEL_BYTES, 1024) | uint64_t(1) << 62;
    uint32_t rounded[KEYS / 16][4];
    round_tile<T>(rounded, probs);
    pin_registers(acc);
    pin_registers(rounded);
    wgmma_fence();
    UNROLL for (int k = 0; k < KEYS / 16; k++)
        wgmma_rs<T, true>(acc, rounded[k], advance_descriptor(values, k * 16 * ROW_BYTES));
    wgmma_commit();
    wgmma_wait<0>();
    pin_registers(acc);
  }
};

FOR_16_BIT(STREAM_KERNELS, sm90, 64, 3)
FOR_16_BIT(STREAM_KERNELS, sm90, 128, 2)
