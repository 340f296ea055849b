// What the mma attention kernels do with slices: 16 tokens of one operand, which lie in shared memory as
// [SIZE / 64][16][128 bytes], swizzled.
#pragma once

#include "attention/gpu/warp_tile.cuh"

// A tile is SLICES adjacent slices.
template <class T, int SIZE, int SLICES>
struct sm80_slices {
  static constexpr int PANEL_BYTES = 16 * 128, SLICE_BYTES = SIZE / 64 * PANEL_BYTES;

  const attention_problem &p;
  const int lane = warp_tile::lane();

  // A row's piece 2k + half, where a piece is 8 columns.
  static DEVICE shared_address piece_of(shared_address slice, int row, int k, int half) {
    return ((slice + swizzled(row, half)) ^ k % 4 * 32) + k / 4 * PANEL_BYTES;
  }

  // The block copies a slice of both operands of a side, with zeros past their edges.
  DEVICE void copy_pair(shared_address to, int apart, int side, int batch, int head, int first) const {
    constexpr int PIECES = SIZE / 8;
    const thin_tensor &a = *attention_operand(&p, side, 0), &b = *attention_operand(&p, side, 1);
    const int column = thread_index() % PIECES * 8, stride = block_threads() / PIECES;
    const int real = column < p.size ? p.lengths[side] - first : 0;
    int row = thread_index() / PIECES;
    const uint16_t *from_a = (const uint16_t *)a.data + token_offset(&a, batch, head, first + row) + column;
    const uint16_t *from_b = (const uint16_t *)b.data + token_offset(&b, batch, head, first + row) + column;
    to += column / 64 * PANEL_BYTES;
    KEEP_ROLLED for (; row < 16;
                     row += stride, from_a += stride * a.strides[2], from_b += stride * b.strides[2]) {
      const shared_address piece = to + row * 128 + ((column / 8 ^ row) & 7) * 16;
      cp_async(piece, from_a, row < real);
      cp_async(piece + apart, from_b, row < real);
    }
  }

  static DEVICE void multiply_twice(float *acc, const uint32_t (&a)[4], const uint32_t (&b)[4]) {
    mma<T>(*(float(*)[4])acc, a, {b[0], b[1]});
    mma<T>(*(float(*)[4])(acc + 4), a, {b[2], b[3]});
  }

  // scores += a * transpose(columns 16k to 16k + 15 of a streamed tile)
  DEVICE void score(float (&scores)[8 * SLICES], const uint32_t (&a)[4], shared_address tile, int k) const {
    UNROLL for (int slice = 0; slice < SLICES; slice++) {
      uint32_t b[4];
      ldmatrix(b, piece_of(tile, lane / 16 * 8 + lane % 8, k, lane / 8 % 2) + slice * SLICE_BYTES);
      multiply_twice(scores + 8 * slice, a, b);
    }
  }

  // acc += probs * the first columns of a streamed tile
  template <int COUNT>
  DEVICE void multiply_values(float (&acc)[COUNT], const float (&probs)[8 * SLICES],
                              shared_address tile) const {
    uint32_t rounded[SLICES][4];
    round_tile<T>(rounded, probs);
    UNROLL for (int slice = 0; slice < SLICES; slice++) {
      UNROLL for (int n = 0; n < COUNT / 8; n++) {
        uint32_t b[4];
        ldmatrix_trans(b, piece_of(tile, lane % 16, n, lane / 16) + slice * SLICE_BYTES);
        multiply_twice(acc + 8 * n, rounded[slice], b);
      }
    }
  }
};
