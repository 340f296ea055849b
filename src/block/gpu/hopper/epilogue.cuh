// The epilogue of Hopper's block-sparse products. A consumer's results pass through a store buffer in shared
// memory, a box of 64 of j by up to 64 of i at a time, so that they reach memory in whole cache lines. A
// box's rows run along whichever index is contiguous in the output.
#pragma once

#include "block/gpu/tile.cuh"

// Where an element of a tile belongs in the output. A negative plane means nowhere.
struct out_place {
  int plane, i, j;
};

template <class T, int BLOCK>
struct tile_epilogue {
  static constexpr int HEIGHT = BLOCK < 64 ? BLOCK : 64, BOXES = STORE_BUFFERS(BLOCK),
                       BYTES = BOXES * STORE_BUFFER_BYTES;
  using tile_acc = float[2][BLOCK / 2];

  const sm90_product_params &all;
  const shared_address boxes;
  const int barrier;
  const block_product &p = all.common.product;
  const bool along_i = all.common.out_runs != ALONG_SECOND && p.out.strides[2] == 1;

  DEVICE void fill(shared_address box, const float *acc) const {
    const int lane = thread_index() % WARP, warp = thread_index() % WARPGROUP / WARP;
    UNROLL for (int i = 0; i < HEIGHT; i += 16) {
      uint32_t pairs[4];  // j's half changes first, and then i's
      UNROLL for (int at = 0; at < 4; at++) {
        pairs[at] = round_pair<T>(acc[i / 2 + 2 * at], acc[i / 2 + 2 * at + 1]);
      }
      if (along_i) {
        stmatrix(box + swizzled(16 * warp + lane % 16, i / 8 + lane / 16), pairs);
      } else {
        stmatrix_trans(box + swizzled(i + lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2), pairs);
      }
    }
  }

  DEVICE bool exists(const out_place &at) const {
    return at.plane >= 0 && at.i < int(p.out.shape[2]) && at.j < int(p.out.shape[3]);
  }

  // A thread keeps to one column of 16-byte pieces. locate(i, j) counts from the box's corner.
  template <class Locate>
  DEVICE void drain(shared_address box, int batch, Locate locate) const {
    const unsigned thread = thread_index() % WARPGROUP;
    const int piece = along_i ? thread % (HEIGHT / 8) : thread % 8;
    const int first_row = along_i ? thread / (HEIGHT / 8) : thread / 8, pitch = along_i ? 1024 / HEIGHT : 16;
    KEEP_ROLLED for (int row = first_row; row < (along_i ? 64 : HEIGHT); row += pitch) {
      const out_place place = locate(along_i ? 8 * piece : row, along_i ? row : 8 * piece);
      if (!exists(place)) continue;
      uint16_t *to = address_in<T>(p.out, batch, place.plane, place.i, place.j);
      const shared_address from = box + swizzled(row, piece);
      const int left = along_i ? int(p.out.shape[2]) - place.i : int(p.out.shape[3]) - place.j;
      if (all.common.out_runs != SCATTERED && left >= 8) {
        store_global(reinterpret_cast<packet<uint32_t, 4> *>(to), load_shared<packet<uint32_t, 4>>(from));
        continue;
      }
      KEEP_ROLLED for (int at = 0; at < 8 && at < left; at++) {
        store_global(to + at * p.out.strides[along_i ? 2 : 3], load_shared<uint16_t>(from + 2 * at));
      }
    }
  }

  // `first_j` is where the consumer's share starts in the tile. With `is_mapped`, each box is one rectangle
  // of the output, and TMA stores it.
  template <class Locate>
  DEVICE void store(int batch, int first_j, const tile_acc &acc, bool is_mapped, Locate locate) const {
    const bool sends = is_mapped && thread_index() % WARPGROUP == 0;
    UNROLL for (int turn = 0; turn < 2 * BLOCK / HEIGHT; turn++) {
      const shared_address box = boxes + turn % BOXES * STORE_BUFFER_BYTES;
      const int i = turn / 2 * HEIGHT, j = first_j + turn % 2 * 64;
      if (sends && turn % BOXES == 0) tma_store_wait<0>();
      if (turn % BOXES == 0) sync_threads(barrier, WARPGROUP);
      fill(box, acc[turn % 2] + i / 2);
      if (is_mapped) fence_proxy_async();
      sync_threads(barrier, WARPGROUP);
      if (!is_mapped) {
        drain(box, batch, [&](int own_i, int own_j) { return locate(i + own_i, j + own_j); });
      } else if (const out_place at = locate(i, j); sends && exists(at)) {
        tma_store_4d(&all.out_map, batch, at.plane, along_i ? at.j : at.i, along_i ? at.i : at.j, box);
      }
    }
  }

  DEVICE void store(const product_tile &tile, int first_j, tile_acc &acc) const {
    activate(reinterpret_cast<float(&)[BLOCK]>(acc), p.activation);
    store(tile.batch, first_j, acc, HEIGHT == 64 && all.out_is_mapped, [&](int i, int j) -> out_place {
      if (!p.is_sampled) return {tile.head, tile.line.index * BLOCK + i, tile.first_j + j};
      return {j / BLOCK < tile.line.count ? tile.first_slot + j / BLOCK : -1, i, j % BLOCK};
    });
  }
};
