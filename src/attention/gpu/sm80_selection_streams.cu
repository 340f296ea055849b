// A selection's products with mma. A tile is [KEYS][SIZE + 8], so that the rows of an ldmatrix fall in
// different banks.
#include "attention/gpu/selection_streams.cuh"

template <class T, int SIZE_>
struct sm80_stream_products {
  static constexpr int SIZE = SIZE_, KEYS = STREAM_KEYS(SIZE), ROW_BYTES = 2 * (SIZE + 8),
                       TILE_BYTES = KEYS * ROW_BYTES;

  static DEVICE shared_address piece_of(shared_address tile, int row, int piece) {
    return tile + row * ROW_BYTES + piece * 16;
  }

  static DEVICE void publish_copies() {}

  static DEVICE void multiply_twice(float *acc, const uint32_t (&a)[4], const uint32_t (&b)[4]) {
    mma<T>(*(float(*)[4])acc, a, {b[0], b[1]});
    mma<T>(*(float(*)[4])(acc + 4), a, {b[2], b[3]});
  }

  // Adds to the scores.
  template <int STEPS>
  static DEVICE void score(float (&scores)[KEYS / 2], const uint32_t (&q)[STEPS][4], shared_address tile,
                           int) {
    const int lane = warp_tile::lane();
    UNROLL for (int k = 0; k < STEPS; k++) {
      UNROLL for (int n = 0; n < KEYS / 16; n++) {
        uint32_t b[4];
        ldmatrix(b, piece_of(tile, lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2) + n * 16 * ROW_BYTES);
        multiply_twice(scores + 8 * n, q[k], b);
      }
    }
  }

  static DEVICE void add_values(float (&acc)[SIZE / 2], const float (&probs)[KEYS / 2], shared_address tile) {
    const int lane = warp_tile::lane();
    uint32_t rounded[KEYS / 16][4];
    round_tile<T>(rounded, probs);
    UNROLL for (int k = 0; k < KEYS / 16; k++) {
      UNROLL for (int n = 0; n < SIZE / 16; n++) {
        uint32_t b[4];
        ldmatrix_trans(b, piece_of(tile, lane % 16, 2 * n + lane / 16) + k * 16 * ROW_BYTES);
        multiply_twice(acc + 8 * n, rounded[k], b);
      }
    }
  }
};

FOR_16_BIT(STREAM_KERNELS, sm80, 64, 3)
FOR_16_BIT(STREAM_KERNELS, sm80, 128, 2)
FOR_16_BIT(STREAM_KERNELS, sm80, 256, 1)
