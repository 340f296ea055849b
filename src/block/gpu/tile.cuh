// What the GPU's product kernels share: which tiles a task has, and how their accumulators start.
//
// j is the tensor cores' M and i their N, so that every block size fills an instruction. A warp tile is the
// 16 of j by BLOCK of i that a warp holds in BLOCK / 2 accumulators, laid out as for wgmma.
#pragma once

#include "block/gpu/element.cuh"
#include "block/gpu/params.h"
#include "cuda/parts/activation.cuh"
#include "cuda/parts/scheduler.cuh"

// Where one step of a tile finds its operands.
struct step_source {
  int own_plane, own_k, other_k;
};

// In a sampled product, the tile's j are those of up to width / BLOCK entries, and `line` lists only these.
struct product_tile {
  int batch, head, first_j, first_slot;
  line_work line;

  template <int BLOCK, int DEPTH>
  DEVICE int steps(const block_product &p) const {
    return p.is_sampled ? int((p.other.shape[3] + DEPTH - 1) / DEPTH) : line.count * (BLOCK / DEPTH);
  }

  template <int BLOCK, int DEPTH>
  DEVICE step_source source_of(const block_product &p, int step) const {
    const int at = step / (BLOCK / DEPTH), k = step % (BLOCK / DEPTH) * DEPTH;
    if (p.is_sampled || at >= line.count) return {head, step * DEPTH, step * DEPTH};
    const layout_entry entry = load_global(line.entries + at);
    return {line.slot_base + entry.slot, k, entry.index * BLOCK + k};
  }

  // The row of `own` at a place in the tile.
  template <int BLOCK>
  DEVICE int own_i(const block_product &p, int place) const {
    return p.is_sampled ? line.index * BLOCK + place : place;
  }

  // Likewise for `other`. Where there is none, it lies past the end.
  template <int BLOCK>
  DEVICE int other_j(const block_product &p, int place) const {
    if (!p.is_sampled) return first_j + place;
    if (place / BLOCK >= line.count) return int(p.other.shape[2]);
    return load_global(&line.entries[place / BLOCK].index) * BLOCK + place % BLOCK;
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

// What the accumulators of one i start from.
template <class T>
DEVICE float initial_acc(const block_product &p, const line_work &line, int i) {
  if (!p.bias.data || i >= p.bias.shape[0]) return line.blank;
  return line.blank +
         to_float<T>(load_global(static_cast<const stored_as<T> *>(p.bias.data) + i * p.bias.strides[0]));
}

template <class T, int BLOCK>
DEVICE void init_acc(const block_product &p, const product_tile &tile, float (&acc)[2][BLOCK / 2]) {
  UNROLL for (int at = 0; at < BLOCK / 2; at++) acc[0][at] = acc[1][at] = tile.line.blank;
  if (!p.bias.data) return;
  const int lane = thread_index() % WARP;
  UNROLL for (int first = 0; first < BLOCK; first += WARP) {
    const float mine = initial_acc<T>(p, tile.line, tile.line.index * BLOCK + first + lane);
    UNROLL for (int pair = 0; pair < (BLOCK < WARP ? BLOCK : WARP) / 4; pair++) {
      const int at = first / 2 + pair / 2 * 4 + pair % 2;
      acc[0][at] = acc[0][at + 2] = acc[1][at] = acc[1][at + 2] =
          shuffle(mine, pair / 2 * 8 + lane % 4 * 2 + pair % 2);
    }
  }
}
