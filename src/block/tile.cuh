// What the GPU's product kernels share: which tiles a task has, and how their sums start and leave.
//
// j is the tensor cores' M and i their N, so that every block size fills an instruction. A strip is the 16 of
// j by BLOCK of i that a warp holds in BLOCK / 2 sums, laid out as for wgmma.
#pragma once

#include "block/element.cuh"
#include "block/gpu_params.h"
#include "cuda/device/activation.cuh"
#include "cuda/device/ptx/transpose.cuh"
#include "cuda/device/tile_order.cuh"

// In a sampled product, the tile's j are those of up to width / BLOCK entries, and `line` lists only these.
struct product_tile {
  int batch, head, first_j, first_slot;
  line_work line;

  template <int BLOCK, int DEPTH>
  DEVICE int steps(const block_product &p) const {
    return p.is_sampled ? int((p.other.shape[3] + DEPTH - 1) / DEPTH) : line.count * (BLOCK / DEPTH);
  }
};

struct product_task {
  int batch, head, rank, part;

  DEVICE product_task(const product_params &params, int task) {
    const block_product &p = params.product;
    tile_place place = place_in_bands(task, params.ranks, p.batch * p.heads * params.parts, params.band);
    int plane = place.column / params.parts;
    batch = plane / p.heads, head = plane % p.heads, part = place.column % params.parts;
    // The last band takes the longest lines first, and the bands before it alternate. So tasks that run
    // together are alike, and find `own` in L2 at each turn.
    const int later_bands = (p.batch * p.heads * params.parts - 1) / params.band - place.column / params.band;
    rank = later_bands % 2 ? params.ranks - 1 - place.row : place.row;
  }

  template <int BLOCK, class Visit>
  DEVICE void for_each_tile(const product_params &params, Visit visit) const {
    const block_product &p = params.product;
    const line_work line = layout_work(&p.layout, p.side, batch, head, rank);
    const int group = params.width / BLOCK;
    int first = p.is_sampled ? part * group : 0;
    if (p.is_sampled && first >= line.count) return;
    do {
      product_tile tile = {batch, head, part * params.width, 0, line};
      if (p.is_sampled) {
        tile.line.entries += first;
        tile.first_slot = first_slot_of(&p.layout, batch, &tile.line);
        tile.line.count = line.count - first < group ? line.count - first : group;
      }
      visit(tile);
      first += params.parts * group;
    } while (p.is_sampled && first < line.count);
  }

  template <class T>
  DEVICE void blank_spares(const product_params &params, int thread, int threads) const {
    const block_product &p = params.product;
    if (!p.is_sampled || part > 0) return;
    blank_spare_slots<T>(p.layout, p.out, batch, head, rank, params.ranks, thread, threads);
  }
};

// What the sums of one i start from.
template <class T>
DEVICE float starting_sum(const block_product &p, const line_work &line, int i) {
  if (!p.bias.data || i >= p.bias.shape[0]) return line.blank;
  return line.blank +
         to_float<T>(load_global(static_cast<const stored_as<T> *>(p.bias.data) + i * p.bias.strides[0]));
}

template <class T, int BLOCK>
DEVICE void start_strips(const block_product &p, const product_tile &tile, float (&sums)[2][BLOCK / 2]) {
  UNROLL for (int at = 0; at < BLOCK / 2; at++) sums[0][at] = sums[1][at] = tile.line.blank;
  if (!p.bias.data) return;
  UNROLL for (int pair = 0; pair < BLOCK / 4; pair++) {
    int at = pair / 2 * 4 + pair % 2,
        i = tile.line.index * BLOCK + pair / 2 * 8 + thread_index() % 4 * 2 + pair % 2;
    sums[0][at] = sums[0][at + 2] = sums[1][at] = sums[1][at + 2] = starting_sum<T>(p, tile.line, i);
  }
}

// Neighbouring lanes trade halves, so that four lanes write a row's 16 elements as one whole sector.
DEVICE void store_sector(uint16_t *row, uint32_t low_half, uint32_t high_half) {
  const int lane = thread_index() % WARP;
  const bool odd = lane % 2;
  uint32_t got = shuffle(odd ? low_half : high_half, lane ^ 1);
  packet<uint32_t, 2> four = {{odd ? got : low_half, odd ? high_half : got}};
  store_global(reinterpret_cast<packet<uint32_t, 2> *>(row + lane % 2 * 8 + lane % 4 / 2 * 4), four);
}

template <class T, int BLOCK>
DEVICE void store_whole_strip(const product_params &params, uint16_t *to, const float (&sums)[BLOCK / 2]) {
  const int64_t i_stride = params.product.out.strides[2], j_stride = params.product.out.strides[3];
  const int g = thread_index() % WARP / 4;
  UNROLL for (int i = 0; i < BLOCK; i += 16) {
    uint32_t pairs[4];  // j's half changes first, and then i's
    UNROLL for (int at = 0; at < 4; at++) pairs[at] =
        round_pair<T>(sums[i / 2 + 2 * at], sums[i / 2 + 2 * at + 1]);
    UNROLL for (int half = 0; half < 2; half++) {
      if (params.out_runs == ALONG_FIRST) {
        store_sector(to + (g + 8 * half) * j_stride + i, pairs[half], pairs[half + 2]);
      } else {
        uint32_t low = transpose_matrix(pairs[2 * half]), high = transpose_matrix(pairs[2 * half + 1]);
        store_sector(to + (i + g + 8 * half) * i_stride, low, high);
      }
    }
  }
}

// `j` is where the strip starts in the tile.
template <class T, int BLOCK>
DEVICE void store_strip(const product_params &params, const product_tile &tile, int j,
                        float (&sums)[BLOCK / 2]) {
  const block_product &p = params.product;
  const int first_i = p.is_sampled ? 0 : tile.line.index * BLOCK,
            first_j = p.is_sampled ? j % BLOCK : tile.first_j + j;
  const int i_left = int(p.out.shape[2]) - first_i, j_left = int(p.out.shape[3]) - first_j;
  if (j_left <= 0 || (p.is_sampled && j / BLOCK >= tile.line.count)) return;
  const int plane = p.is_sampled ? tile.first_slot + j / BLOCK : tile.head;
  stored_as<T> *to = address_in<T>(p.out, tile.batch, plane, first_i, first_j);
  activate(sums, p.activation);
  if constexpr (!is_fp32<T>) {
    if (params.out_runs != SCATTERED && i_left >= BLOCK && j_left >= 16)
      return store_whole_strip<T, BLOCK>(params, to, sums);
  }
  const int g = thread_index() % WARP / 4, t = thread_index() % 4;
  to += 2 * t * p.out.strides[2] + g * p.out.strides[3];
  UNROLL for (int i = 0; i < BLOCK; i += 8, to += 8 * p.out.strides[2]) {
    UNROLL for (int at = 0; at < 4; at++) {
      if (i + 2 * t + at % 2 >= i_left || g + at / 2 * 8 >= j_left) continue;
      store_global(to + at % 2 * p.out.strides[2] + at / 2 * 8 * p.out.strides[3],
                   from_float<T>(sums[i / 2 + at]));
    }
  }
}

// Where one step of a tile finds its operands, for kernels whose threads fetch them.
template <int BLOCK, int DEPTH>
struct step_source {
  const block_product &p;
  const product_tile &tile;
  int own_plane, own_i, own_k, other_k;

  DEVICE step_source(const block_product &product, const product_tile &of, int step) : p(product), tile(of) {
    if (p.is_sampled) {
      own_plane = tile.head, own_i = tile.line.index * BLOCK, own_k = other_k = step * DEPTH;
    } else {
      const layout_entry entry = load_global(tile.line.entries + step / (BLOCK / DEPTH));
      own_plane = tile.line.slot_base + entry.slot, own_i = 0, own_k = step % (BLOCK / DEPTH) * DEPTH;
      other_k = entry.index * BLOCK + own_k;
    }
  }

  // The j at a place in the tile. Where there is none, it lies past the end of `other`.
  DEVICE int other_j(int place) const {
    if (!p.is_sampled) return tile.first_j + place;
    if (place / BLOCK >= tile.line.count) return int(p.other.shape[2]);
    return load_global(&tile.line.entries[place / BLOCK].index) * BLOCK + place % BLOCK;
  }
};
