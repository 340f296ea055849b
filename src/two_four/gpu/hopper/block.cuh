// What the parts of Hopper's kernel agree on: the tile, the warps' roles and shared memory. kernel.cuh draws
// them.
#pragma once

#include "cuda/parts/scheduler.cuh"
#include "two_four/gpu/formats.cuh"
#include "two_four/gpu/hopper/params.h"

template <class F, int ROWS_, int TOKENS_, bool IS_GROUPED_ = false>
struct sm90_block {
  using format = F;
  static constexpr bool IS_GROUPED = IS_GROUPED_;  // so a short tile is followed by another expert's tokens
  static constexpr int ROWS = ROWS_, TOKENS = TOKENS_, SLABS = ROWS / SLAB_ROWS;
  static constexpr int CONSUMERS = SM90_CONSUMERS(ROWS), OWN_SLABS = SLABS / CONSUMERS;
  static constexpr bool CUTS = !IS_GROUPED && SM90_CUTS(ROWS, TOKENS);
  static constexpr int DEPTH = SM90_DEPTH(F::FORM, ROWS, TOKENS);
  static constexpr int X_TILES = DEPTH * F::X_TILES;    // in a stage
  static constexpr int STRIP_BYTES = DEPTH * F::BYTES;  // 64 rows of a stage
  static constexpr int WEIGHT_BYTES = SLABS * STRIP_BYTES, X_BYTES = TOKENS * X_STEP_BYTES;
  using tile_acc = typename F::acc_type[OWN_SLABS][TOKENS / 2];
  static_assert(ROWS == CONSUMERS * OWN_SLABS * SLAB_ROWS, "consumers take whole slabs");
  static_assert(X_BYTES / 2 % 1024 == 0 && STORE_STEP * RESULT_BYTES % 1024 == 0,
                "swizzled tiles, and a peer's half of x, are aligned to 1024 bytes");

  const sm90_params &params;
  const int peers = params.schedule.peers;
  const int store_buffer_bytes = params.store_tokens * RESULT_BYTES;
  const shared_address store_buffers = shared_base();
  const shared_address x_stages = store_buffers + CONSUMERS * store_buffer_bytes;
  const shared_address weight_stages = x_stages + params.stages * X_TILES * X_BYTES;
  const shared_address barriers = weight_stages + params.stages * WEIGHT_BYTES;
  const shared_address inbox_barriers = barriers + params.stages * STAGE_BARRIER_BYTES;
  const int warp = uniform_warp_index(), warpgroup = warp / 4, thread = thread_index() % WARPGROUP;

  // A low tile fills the first consumers, and leaves the others one slab or none.
  static DEVICE bool has_slab(const work_tile &tile, int slab) {
    return !CUTS || slab * SLAB_ROWS < tile.rows;
  }
  DEVICE bool has_own_slab(const work_tile &tile, int own) const {
    return has_slab(tile, warpgroup * OWN_SLABS + own);
  }
};
