// The epilogue of the block-sparse products that any GPU runs. It stores straight from the registers.
#pragma once

#include "block/gpu/tile.cuh"

// Neighbouring lanes trade halves, so that four lanes write a row's 16 elements as one whole sector.
DEVICE void store_sector(uint16_t *row, uint32_t low_half, uint32_t high_half) {
  const int lane = thread_index() % WARP;
  const bool odd = lane % 2;
  uint32_t got = shuffle(odd ? low_half : high_half, lane ^ 1);
  packet<uint32_t, 2> four = {{odd ? got : low_half, odd ? high_half : got}};
  store_global(reinterpret_cast<packet<uint32_t, 2> *>(row + lane % 2 * 8 + lane % 4 / 2 * 4), four);
}

template <class T, int BLOCK>
DEVICE void store_whole_warp_tile(const product_params &params, uint16_t *to, const float (&acc)[BLOCK / 2]) {
  const int64_t i_stride = params.product.out.strides[2], j_stride = params.product.out.strides[3];
  const int g = thread_index() % WARP / 4;
  UNROLL for (int i = 0; i < BLOCK; i += 16) {
    uint32_t pairs[4];  // j's half changes first, and then i's
    UNROLL for (int at = 0; at < 4; at++) pairs[at] =
        round_pair<T>(acc[i / 2 + 2 * at], acc[i / 2 + 2 * at + 1]);
    UNROLL for (int half = 0; half < 2; half++) {
      if (params.out_runs == ALONG_FIRST) {
        store_sector(to + (g + 8 * half) * j_stride + i, pairs[half], pairs[half + 2]);
      } else {
        uint32_t low = movmatrix_trans(pairs[2 * half]), high = movmatrix_trans(pairs[2 * half + 1]);
        store_sector(to + (i + g + 8 * half) * i_stride, low, high);
      }
    }
  }
}

// `j` is where the warp tile starts in the tile.
template <class T, int BLOCK>
DEVICE void store_warp_tile(const product_params &params, const product_tile &tile, int j,
                            float (&acc)[BLOCK / 2]) {
  const block_product &p = params.product;
  const int first_i = p.is_sampled ? 0 : tile.line.index * BLOCK,
            first_j = p.is_sampled ? j % BLOCK : tile.first_j + j;
  const int i_left = int(p.out.shape[2]) - first_i, j_left = int(p.out.shape[3]) - first_j;
  if (j_left <= 0 || (p.is_sampled && j / BLOCK >= tile.line.count)) return;
  const int plane = p.is_sampled ? tile.first_slot + j / BLOCK : tile.head;
  stored_as<T> *to = address_in<T>(p.out, tile.batch, plane, first_i, first_j);
  activate(acc, p.activation);
  if constexpr (!is_fp32<T>) {
    if (params.out_runs != SCATTERED && i_left >= BLOCK && j_left >= 16)
      return store_whole_warp_tile<T, BLOCK>(params, to, acc);
  }
  const int g = thread_index() % WARP / 4, t = thread_index() % 4;
  to += 2 * t * p.out.strides[2] + g * p.out.strides[3];
  UNROLL for (int i = 0; i < BLOCK; i += 8, to += 8 * p.out.strides[2]) {
    UNROLL for (int at = 0; at < 4; at++) {
      if (i + 2 * t + at % 2 >= i_left || g + at / 2 * 8 >= j_left) continue;
      store_global(to + at % 2 * p.out.strides[2] + at / 2 * 8 * p.out.strides[3],
                   from_float<T>(acc[i / 2 + at]));
    }
  }
}

// A warp's two warp tiles. The loop stays rolled, since the code is long.
template <class T, int BLOCK>
DEVICE void store_warp_tiles(const product_params &params, const product_tile &tile, int j,
                             float (&acc)[2][BLOCK / 2]) {
  KEEP_ROLLED for (int warp_tile = 0; warp_tile < 2; warp_tile++) {
    store_warp_tile<T, BLOCK>(params, tile, j + 16 * warp_tile, acc[0]);
    UNROLL for (int at = 0; at < BLOCK / 2; at++) acc[0][at] = acc[1][at];
  }
}
