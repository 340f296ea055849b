// Block-sparse products on Hopper, one line (block row or block column) of the layout at a time.
//
// The tile is the line's BLOCK of i by `width` of j. A step is DEPTH of k from one kept block:
//
//                    CONSUMER_WIDTH of j
//                  +---------------------+---------------------+
//     BLOCK of i   |     consumer 0      |     consumer 1      |   two wgmmas each, of 64 of j
//                  +---------------------+---------------------+
//
// Warps:
//   one or two warpgroups   consumers, which never see the pattern
//   the next two warps      producers, of `own` and of `other`; they walk the line, and issue TMA loads
// The blocks of a cluster take the same line for neighbouring j, and share the loads of `own` by multicast.
//
// Shared memory:
//   store buffers   [consumers][STORE_BUFFERS][STORE_BUFFER_BYTES]
//   other           [stages][width][DEPTH], swizzled
//   own             [stages][BLOCK][DEPTH], swizzled
//   mbarriers       [stages] {full, empty}
#include "block/gpu/hopper/mainloop.cuh"

template <class T, int BLOCK, int DEPTH>
struct lines_kernel {
  static constexpr int ROW_BYTES = 2 * DEPTH, OWN_BYTES = BLOCK * ROW_BYTES;
  static_assert(DEPTH % 16 == 0 && DEPTH <= MAX_BOX_ROW, "a panel's row is at most one swizzle wide");
  using box = tile_epilogue<T, BLOCK>;
  using tile_acc = float[2][BLOCK / 2];

  const sm90_product_params &all;
  const product_params &params = all.common;
  const block_product &p = params.product;

  const int consumers = params.width / CONSUMER_WIDTH, other_bytes = params.width * ROW_BYTES;
  const shared_address store_buffers = shared_base(), other_stages = store_buffers + consumers * box::BYTES;
  const shared_address own_stages = other_stages + all.stages * other_bytes;
  pipeline stages = {own_stages + all.stages * OWN_BYTES, all.stages};

  const int warp = uniform_warp_index(), lane = thread_index() % WARP;
  const int peer = block_index() % all.peers;

  DEVICE shared_address own_stage() const { return own_stages + stages.stage * OWN_BYTES; }
  DEVICE shared_address other_stage() const { return other_stages + stages.stage * other_bytes; }

  template <class Visit>
  DEVICE void for_each_tile(bool blanks_spares, Visit visit) const {
    for_each_task(all, [&](product_task task) {
      task.part = task.part * all.peers + peer;
      if (blanks_spares) task.blank_spares<T>(params, thread_index(), consumers * WARPGROUP);
      task.for_each_tile<BLOCK>(params, visit);
    });
  }

  // ---- The producers ----

  // Calls load(entry, k) from one lane for each stage. The warp reads entries 32 at a time, so that their
  // latency is seldom paid.
  template <class Load>
  DEVICE void for_each_step(const line_work &line, Load load) {
    layout_entry mine = {};
    KEEP_ROLLED for (int at = 0; at < line.count; at++) {
      if (at % WARP == 0 && at + lane < line.count) mine = load_global(line.entries + at + lane);
      const layout_entry entry = {shuffle(mine.index, at % WARP), shuffle(mine.slot, at % WARP)};
      KEEP_ROLLED for (int k = 0; k < BLOCK; k += DEPTH, stages.advance()) {
        if (elect_one()) load(entry, k);
      }
    }
  }

  DEVICE void load_listed_own(const product_tile &tile) {
    const panel_source<DEPTH> own(all.own_map, p.own, params.own_runs, tile.batch);
    for_each_step(tile.line, [&](layout_entry entry, int k) {
      const shared_address full = stages.acquire(OWN_BYTES);
      if ((stages.stage & (all.peers - 1)) != peer) return;
      own.load(own_stage(), tile.line.slot_base + entry.slot, 0, k, BLOCK, full,
               all.peers > 1 ? (1 << all.peers) - 1 : 0);
    });
  }

  DEVICE void load_listed_other(const product_tile &tile) {
    const other_panel<DEPTH> other(all, tile.batch, tile.first_j, params.width);
    for_each_step(tile.line, [&](layout_entry entry, int k) {
      const shared_address full = stages.acquire(other.bytes());
      if (other.rows == 0) return;
      other.load(other_stage(), tile.head, tile.first_j, entry.index * BLOCK + k, other.rows, full);
    });
  }

  // Each entry is a panel of its own, so the producers take them in turn. A tile with few leaves stale panels
  // in the stage, and drops their results.
  DEVICE void load_sampled(const product_tile &tile, bool is_own) {
    constexpr int MOST = 256 / BLOCK / LINE_PRODUCERS;
    const panel_source<DEPTH> own(all.own_map, p.own, params.own_runs, tile.batch);
    const panel_source<DEPTH> other(all.other_map, p.other, params.other_runs, tile.batch);
    const int panels = shuffle((tile.line.count + !is_own) / LINE_PRODUCERS, 0);
    const int mine = lane < tile.line.count ? load_global(&tile.line.entries[lane].index) : 0;
    int rows[MOST];
    UNROLL for (int at = 0; at < MOST; at++) rows[at] = shuffle(mine, LINE_PRODUCERS * at + is_own) * BLOCK;
    KEEP_ROLLED for (int k = 0; k < p.other.shape[3]; k += DEPTH, stages.advance()) {
      if (!elect_one()) continue;
      const shared_address full = stages.acquire((panels + is_own) * OWN_BYTES);
      if (is_own) own.load(own_stage(), tile.head, tile.line.index * BLOCK, k, BLOCK, full);
      UNROLL for (int at = 0; at < MOST; at++) {
        if (at >= panels) break;
        other.load(other_stage() + (LINE_PRODUCERS * at + is_own) * OWN_BYTES, tile.head, rows[at], k, BLOCK,
                   full);
      }
    }
  }

  DEVICE void load(bool is_own) {
    for_each_tile(false, [&](const product_tile &tile) {
      if (DEPTH == MAX_BOX_ROW && p.is_sampled) return load_sampled(tile, is_own);
      if constexpr (DEPTH <= BLOCK) is_own ? load_listed_own(tile) : load_listed_other(tile);
    });
    sync_warp();
    stages.wait_for_releases();
  }

  // ---- The consumers ----

  template <bool OTHER_TRANSPOSED, bool OWN_TRANSPOSED>
  DEVICE void multiply(tile_acc &acc, int steps) {
    const panel_operand<DEPTH, OTHER_TRANSPOSED> a(other_stages + warp / 4 * CONSUMER_WIDTH * ROW_BYTES,
                                                   p.is_sampled ? BLOCK : MAX_BOX_ROW);
    const panel_operand<DEPTH, OWN_TRANSPOSED> b(own_stages, BLOCK);
    KEEP_ROLLED for (; steps > 0; steps--) {
      multiply_stage<T, false>(acc, stages, all.peers, a, stages.stage * other_bytes, b,
                               stages.stage * OWN_BYTES);
    }
  }

  DEVICE void compute(const product_tile &tile) {
    tile_acc acc;
    init_acc<T, BLOCK>(p, tile, acc);
    const int steps = shuffle(tile.steps<BLOCK, DEPTH>(p), 0), consumer = warp / 4;
    with_directions(params, [&](auto other, auto own) { multiply<other.value, own.value>(acc, steps); });
    box{all, store_buffers + consumer * box::BYTES, 1 + consumer}.store(tile, consumer * CONSUMER_WIDTH, acc);
  }

  DEVICE void run() {
    start_block(stages, LINE_PRODUCERS, consumers * all.peers, all.peers);
    if (warp >= 4 * consumers) return load(warp == 4 * consumers);
    for_each_tile(true, [&](const product_tile &tile) { compute(tile); });
    if (thread_index() % WARPGROUP == 0) tma_store_wait<0>();
  }
};

#define ONE_TYPE(T, kind, block, depth)                                                                      \
  KERNEL(sm90_block_##kind##_##block##_##T, sm90_product_params, LINE_THREADS(256), LINE_RESIDENTS(block)) { \
    lines_kernel<T, block, depth>{params}.run();                                                             \
  }
FOR_16_BIT(ONE_TYPE, lines, 16, 16)
FOR_16_BIT(ONE_TYPE, lines, 32, 32)
FOR_16_BIT(ONE_TYPE, lines, 64, 64)
FOR_16_BIT(ONE_TYPE, lines, 128, 64)

// A sampled product's stages may be deeper than its blocks.
FOR_16_BIT(ONE_TYPE, sampled, 16, 64)
FOR_16_BIT(ONE_TYPE, sampled, 32, 64)
