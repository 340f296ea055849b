// Block-sparse products on Hopper. Only the two loader warps, one for each operand, know the pattern. They
// feed a ring of stages through the copy engine, and consumer warpgroups drain it with wgmma.
#include "block/tile.cuh"
#include "cuda/device/ptx/stack.cuh"
#include "cuda/device/ptx/wgmma_oriented.cuh"
#include "cuda/device/ring.cuh"

template <class T, int BLOCK, int DEPTH>
struct sm90_matmul_kernel {
  static constexpr int ROW_BYTES = 2 * DEPTH, OWN_BYTES = BLOCK * ROW_BYTES, SLAB_BYTES = 64 * ROW_BYTES;
  using tile_sums = float[2][BLOCK / 2];

  const sm90_product_params &maps;
  const product_params &params = maps.common;
  const block_product &p = params.product;

  const int other_bytes = params.width * ROW_BYTES;
  const shared_address other_stages = shared_base(), own_stages = other_stages + maps.stages * other_bytes;
  ring stages = {own_stages + maps.stages * OWN_BYTES, maps.stages};

  // The shuffle tells the compiler that a warp agrees on the role.
  const int warp = shuffle(thread_index() / WARP, 0), lane = thread_index() % WARP;
  const int consumers = params.width / CONSUMER_WIDTH;

  // Tasks come longest first, so every other round is dealt backwards.
  template <class Visit>
  DEVICE void for_each_task(Visit visit) const {
    for (int first = 0, odd = 0; first < params.tasks; first += grid_blocks(), odd ^= 1) {
      int task = first + (odd ? grid_blocks() - 1 - block_index() : block_index());
      if (task < params.tasks) visit(product_task(params, task));
    }
  }

  // ---- The loaders ----

  // `rows` by DEPTH of an operand. A transposed one arrives in boxes of up to MAX_BOX_ROW rows.
  DEVICE void load_panel(bool is_own, shared_address to, int batch, int plane, int row, int k,
                         int rows) const {
    const thin_tensor &from = is_own ? p.own : p.other;
    const tensor_map *map = is_own ? &maps.own_map : &maps.other_map;
    const shared_address full = stages.full(stages.stage);
    batch = from.strides[0] ? batch : 0, plane = from.strides[1] ? plane : 0;
    if ((is_own ? params.own_runs : params.other_runs) == ALONG_SECOND)
      return stack_load(to, map, batch, plane, row, k, full);
    KEEP_ROLLED for (int at = 0; at < rows; at += MAX_BOX_ROW)
        stack_load(to + at * ROW_BYTES, map, batch, plane, k, row + at, full);
  }

  DEVICE shared_address own_stage() const { return own_stages + stages.stage * OWN_BYTES; }
  DEVICE shared_address other_stage() const { return other_stages + stages.stage * other_bytes; }

  // The warp reads entries 32 at a time, so that their latency is seldom paid.
  template <bool IS_OWN>
  DEVICE void load_listed(const product_tile &tile) {
    int mine = 0;
    KEEP_ROLLED for (int at = 0; at < tile.line.count; at++) {
      if (at % WARP == 0 && at + lane < tile.line.count) {
        const layout_entry entry = load_global(tile.line.entries + at + lane);
        mine = IS_OWN ? tile.line.slot_base + entry.slot : entry.index * BLOCK;
      }
      const int place = shuffle(mine, at % WARP);
      KEEP_ROLLED for (int k = 0; k < BLOCK; k += DEPTH, stages.advance()) {
        if (!elect_one()) continue;
        stages.claim(IS_OWN ? OWN_BYTES : other_bytes);
        if constexpr (IS_OWN) {
          load_panel(true, own_stage(), tile.batch, place, 0, k, BLOCK);
        } else {
          load_panel(false, other_stage(), tile.batch, tile.head, tile.first_j, place + k, params.width);
        }
      }
    }
  }

  // A tile with few entries leaves stale panels in the stage, and drops their results.
  template <bool IS_OWN>
  DEVICE void load_sampled(const product_tile &tile) {
    const int panels = IS_OWN ? 1 : tile.line.count;
    const int row =
        BLOCK * (IS_OWN || lane >= panels ? tile.line.index : load_global(&tile.line.entries[lane].index));
    KEEP_ROLLED for (int k = 0; k < p.other.shape[3]; k += DEPTH, stages.advance()) {
      if (lane == 0) stages.claim(panels * OWN_BYTES);
      sync_warp();
      if (lane >= panels) continue;
      load_panel(IS_OWN, IS_OWN ? own_stage() : other_stage() + lane * OWN_BYTES, tile.batch, tile.head, row,
                 k, BLOCK);
    }
  }

  template <bool IS_OWN>
  DEVICE void load() {
    for_each_task([&](const product_task &task) {
      task.for_each_tile<BLOCK>(params, [&](const product_tile &tile) {
        p.is_sampled ? load_sampled<IS_OWN>(tile) : load_listed<IS_OWN>(tile);
      });
    });
  }

  // ---- The consumers ----

  // What load_panel left in shared memory, as a wgmma operand.
  template <bool TRANSPOSED>
  struct operand {
    const int box_row_bytes;
    DEVICE explicit operand(int rows)
        : box_row_bytes(TRANSPOSED ? 2 * int(smaller(rows, MAX_BOX_ROW)) : ROW_BYTES) {}

    DEVICE uint64_t at(shared_address panel, int k) const {
      const uint64_t swizzle = box_row_bytes == 128 ? 1 : box_row_bytes == 64 ? 2 : 3;
      return core_matrix_descriptor(panel + k * (TRANSPOSED ? box_row_bytes : 2),
                                    TRANSPOSED ? DEPTH * box_row_bytes : 16, 8 * box_row_bytes) |
             swizzle << 62;
    }
  };

  DEVICE void release(int stage) const {
    if (thread_index() % WARPGROUP == 0) barrier_arrive(stages.empty(stage));
  }

  template <bool OTHER_TRANSPOSED, bool OWN_TRANSPOSED>
  DEVICE void multiply(tile_sums &sums, int steps) {
    const operand<OTHER_TRANSPOSED> a(p.is_sampled ? BLOCK : MAX_BOX_ROW);
    const operand<OWN_TRANSPOSED> b(BLOCK);
    int previous = -1;
    KEEP_ROLLED do {
      const shared_address slabs = other_stage() + warp / 4 * 2 * SLAB_BYTES;
      stages.wait_until_full();
      UNROLL for (int slab = 0; slab < 2; slab++) pin_sums(sums[slab]);
      wgmma_begin();
      UNROLL for (int k = 0; k < DEPTH; k += 16) {
        UNROLL for (int slab = 0; slab < 2; slab++) {
          wgmma_oriented<T, OTHER_TRANSPOSED, OWN_TRANSPOSED>(sums[slab], a.at(slabs + slab * SLAB_BYTES, k),
                                                              b.at(own_stage(), k));
        }
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (previous >= 0) release(previous);
      previous = stages.stage;
      stages.advance();
    }
    while (--steps > 0)
      ;
    wgmma_wait<0>();
    release(previous);
    UNROLL for (int slab = 0; slab < 2; slab++) pin_sums(sums[slab]);
  }

  DEVICE void compute(const product_tile &tile) {
    tile_sums sums;
    start_strips<T, BLOCK>(p, tile, sums);
    const int steps = shuffle(tile.steps<BLOCK, DEPTH>(p), 0);
    const bool own_transposed = params.own_runs == ALONG_FIRST;
    if (steps > 0 && params.other_runs == ALONG_FIRST) {
      own_transposed ? multiply<true, true>(sums, steps) : multiply<true, false>(sums, steps);
    } else if (steps > 0) {
      own_transposed ? multiply<false, true>(sums, steps) : multiply<false, false>(sums, steps);
    }
    UNROLL for (int slab = 0; slab < 2; slab++) {
      store_strip<T, BLOCK>(params, tile, warp / 4 * CONSUMER_WIDTH + slab * 64 + warp % 4 * 16, sums[slab]);
    }
  }

  DEVICE void run() {
    if (thread_index() == 0) stages.init(BLOCK_LOADERS, consumers);
    sync_block();
    if (warp == 4 * consumers) return load<true>();
    if (warp > 4 * consumers) return load<false>();
    for_each_task([&](const product_task &task) {
      task.blank_spares<T>(params, thread_index(), consumers * WARPGROUP);
      task.for_each_tile<BLOCK>(params, [&](const product_tile &tile) { compute(tile); });
    });
  }
};

#define ONE_TYPE(T, block, depth)                                                                 \
  KERNEL(sm90_block_matmul_##block##x##depth##_##T, sm90_product_params, BLOCK_SM90_THREADS(256), \
         BLOCK_SM90_RESIDENTS(block)) {                                                           \
    sm90_matmul_kernel<T, block, depth>{params}.run();                                            \
  }
#define BOTH_TYPES(...) ONE_TYPE(f16, __VA_ARGS__) ONE_TYPE(bf16, __VA_ARGS__)
BOTH_TYPES(16, 16)
BOTH_TYPES(16, 64)
BOTH_TYPES(32, 32)
BOTH_TYPES(32, 64)
BOTH_TYPES(64, 64)
BOTH_TYPES(128, 64)
