// Products with packed blocks of up to 64 on Hopper. Fetching `other` anew for each line would swamp L2. So a
// tile has several lines, and sweeps all of k as a dense product would, but fetches and multiplies only kept
// blocks.
//
// The tile is SWEEP_HEIGHT of i by SWEEP_WIDTH of j. A step is SWEEP_DEPTH of k, and has a place for each
// block that could be there. With blocks of 32:
//
//              one step                  SWEEP_WIDTH of j
//     line 0   | # |   |           +--------------+--------------+
//     line 1   |   |   |     ->    |  consumer 0  |  consumer 1  |     # is a kept block
//     line 2   | # | # |           |              |              |
//     line 3   |   | # |           +--------------+--------------+
//
// Warps:
//   warpgroups 0 and 1   consumers, which issue a wgmma for each bit of a stage's header
//   the next four warps  producers; each loads 64 of j of `other`, and the blocks of its share of the lines
// The two blocks of a cluster take neighbouring i, and share `other` by multicast. With blocks of 64, a
// cluster has so few lines that it pays to skip the steps where none has a block.
//
// Shared memory:
//   zeros           128 bytes, for add_zeros
//   headers         [stages][producers], a byte each, with a bit for each place that holds a block
//   mbarriers       [stages] {full, empty}, up to SWEEP_EXTRA_BYTES
//   store buffers   [consumers][2][STORE_BUFFER_BYTES]
//   stages          [stages] of `other` [SWEEP_WIDTH][SWEEP_DEPTH], and then blocks [LINES][ACROSS]
#include "block/gpu/hopper/mainloop.cuh"

// A line's blocks, 32 places at a time. The warp reads their entries one turn early, one to a lane.
struct line_window {
  const layout_entry *next = nullptr;
  int left = 0;
  layout_entry upcoming;
  uint32_t kept;  // a bit for each place
  int slots, taken;

  DEVICE void read() {
    const int lane = thread_index() % WARP;
    upcoming = lane < left ? load_global(next + lane) : layout_entry{INT32_MAX, 0};
  }

  DEVICE void move_to(int first_place) {
    const int place = upcoming.index - first_place;
    kept = warp_or(place < WARP ? 1U << place : 0);
    slots = upcoming.slot, taken = 0;
    next += popcount(kept), left -= popcount(kept);
    read();
  }

  DEVICE int take_slot() { return shuffle(slots, taken++); }
};

template <class T, int BLOCK>
struct sweep_kernel {
  static constexpr int LINES = SWEEP_HEIGHT / BLOCK,
                       OWN_LINES = (LINES + SWEEP_PRODUCERS - 1) / SWEEP_PRODUCERS;
  static constexpr int ACROSS = SWEEP_DEPTH / BLOCK, BLOCK_BYTES = 2 * BLOCK * BLOCK;
  static constexpr int SLAB_BYTES = 64 * SWEEP_DEPTH * 2, OTHER_BYTES = SWEEP_WIDTH * SWEEP_DEPTH * 2;
  static constexpr int CONSUMERS = SWEEP_WIDTH / CONSUMER_WIDTH;
  static constexpr int WINDOW_STEPS = WARP / ACROSS;
  static constexpr bool SKIPS = BLOCK == SWEEP_DEPTH;
  static constexpr uint8_t TILE_ENDS = 0x80;  // the header of an empty stage that follows skipping steps
  static_assert(OWN_LINES * ACROSS <= (SKIPS ? 7 : 8), "a producer's places fit in its byte of the header");
  using box = tile_epilogue<T, SWEEP_HEIGHT>;
  using tile_acc = float[2][SWEEP_HEIGHT / 2];

  const sm90_product_params &all;
  const product_params &params = all.common;
  const block_product &p = params.product;

  const shared_address zeros = shared_base(), headers = zeros + 128,
                       store_buffers = zeros + SWEEP_EXTRA_BYTES;
  const shared_address first_stage = store_buffers + CONSUMERS * box::BYTES;
  pipeline stages = {headers + SWEEP_STAGES * SWEEP_PRODUCERS, SWEEP_STAGES};

  const int warp = uniform_warp_index(), peer = block_index() % SWEEP_PEERS;
  const int steps = int(divide_up(p.other.shape[3], SWEEP_DEPTH));

  // A tile's line stands for its group of lines, and has no entries.
  template <class Visit>
  DEVICE void for_each_tile(Visit visit) const {
    for_each_task(all, [&](const product_task &task) {
      const float blank = load_global(&line_at(task.batch, task.head, 0)->blank);
      visit(product_tile{task.batch,
                         task.head,
                         task.part * SWEEP_WIDTH,
                         0,
                         {nullptr, task.rank * SWEEP_PEERS + peer, 0, 0, blank}});
    });
  }

  DEVICE const layout_line *line_at(int batch, int head, int index) const {
    return p.layout.lines[p.side] + layout_line_at(&p.layout, p.side, batch, head, index);
  }

  // ---- The producers. Each warp has a slab of 64 of j, and its share of the lines. ----

  DEVICE line_window window_on(const product_tile &tile, int index, bool is_wanted = true) const {
    line_window window;
    if (is_wanted && index < p.layout.lengths[p.side]) {
      const layout_line line = load_global(line_at(tile.batch, tile.head, index));
      window.next = layout_entries(&p.layout, p.side, tile.batch) + line.first;
      window.left = line.count;
    }
    window.read();
    return window;
  }

  // Calls visit(step) with the windows on it, for the same steps in both blocks of the cluster.
  template <class Visit>
  DEVICE void for_each_step(const product_tile &tile, line_window (&windows)[OWN_LINES], Visit visit) {
    line_window neighbours[SWEEP_PEERS * LINES];
    if constexpr (SKIPS) {
      UNROLL for (int at = 0; at < SWEEP_PEERS * LINES; at++) {
        neighbours[at] = window_on(tile, (tile.line.index - peer) * LINES + at);
      }
    }
    KEEP_ROLLED for (int first = 0; first < steps; first += WINDOW_STEPS) {
      UNROLL for (line_window &window : windows) window.move_to(first * ACROSS);
      uint32_t wanted = SKIPS ? 0 : (1U << smaller(steps - first, WINDOW_STEPS)) - 1;
      if constexpr (SKIPS) {
        UNROLL for (line_window &window : neighbours) window.move_to(first), wanted |= window.kept;
      }
      KEEP_ROLLED for (; wanted; wanted &= wanted - 1, stages.advance()) visit(first + lowest_bit(wanted));
    }
    if constexpr (SKIPS) {
      stages.wait_until_empty();
      if (elect_one()) announce(TILE_ENDS, 0);
      stages.advance();
    }
  }

  DEVICE void announce(uint8_t header, int bytes) const {
    store_shared(headers + stages.stage * SWEEP_PRODUCERS + warp % SWEEP_PRODUCERS, header);
    mbarrier_arrive_expect_tx(stages.full(stages.stage), bytes);
  }

  DEVICE void load(const product_tile &tile) {
    const int producer = warp % SWEEP_PRODUCERS, first_j = tile.first_j + 64 * producer;
    const int slot_base = layout_slot_base(&p.layout, tile.head);
    const panel_source<BLOCK> own(all.own_map, p.own, params.own_runs, tile.batch);
    const other_panel<SWEEP_DEPTH> other(all, tile.batch, first_j, 64);
    const bool loads_other = other.rows > 0 && producer % SWEEP_PEERS == peer;
    line_window windows[OWN_LINES];
    UNROLL for (int at = 0; at < OWN_LINES; at++) {
      const int line = producer * OWN_LINES + at;
      windows[at] = window_on(tile, tile.line.index * LINES + line, line < LINES);
    }

    for_each_step(tile, windows, [&](int step) {
      uint32_t kept = 0, of_line[OWN_LINES];
      UNROLL for (int at = 0; at < OWN_LINES; at++) {
        of_line[at] = windows[at].kept >> step % WINDOW_STEPS * ACROSS & ((1 << ACROSS) - 1);
        kept |= of_line[at] << at * ACROSS;
      }
      const shared_address stage = first_stage + stages.stage * SWEEP_STAGE_BYTES;
      const shared_address full = stages.full(stages.stage);
      stages.wait_until_empty();
      if (elect_one()) {
        announce(uint8_t(kept), other.bytes() + popcount(kept) * BLOCK_BYTES);
        if (loads_other) {
          other.load(stage + producer * SLAB_BYTES, tile.head, first_j, step * SWEEP_DEPTH, 64, full,
                     (1 << SWEEP_PEERS) - 1);
        }
      }
      UNROLL for (int at = 0; at < OWN_LINES; at++) {
        KEEP_ROLLED for (uint32_t left = of_line[at]; left; left &= left - 1) {
          const int place = (producer * OWN_LINES + at) * ACROSS + lowest_bit(left);
          const int slot = slot_base + windows[at].take_slot();
          if (elect_one()) own.load(stage + OTHER_BYTES + place * BLOCK_BYTES, slot, 0, 0, BLOCK, full);
        }
      }
    });
  }

  // ---- The consumers ----

  static DEVICE auto &of_line(float *acc, int line) {
    return *reinterpret_cast<float(*)[BLOCK / 2]>(acc + line * BLOCK / 2);
  }

  template <bool OTHER_TRANSPOSED, bool OWN_TRANSPOSED>
  DEVICE void multiply(tile_acc &acc) {
    KEEP_ROLLED for (int step = 0; SKIPS || step < steps; step++) {
      const shared_address stage = first_stage + stages.stage * SWEEP_STAGE_BYTES;
      const panel_operand<SWEEP_DEPTH, OTHER_TRANSPOSED> a(stage + warp / 4 * 2 * SLAB_BYTES, 64);
      const panel_operand<BLOCK, OWN_TRANSPOSED> b(stage + OTHER_BYTES, BLOCK);
      stages.wait_until_full();
      const uint32_t kept = shuffle(load_shared<uint32_t>(headers + stages.stage * SWEEP_PRODUCERS), 0);
      UNROLL for (int slab = 0; slab < 2; slab++) pin_registers(acc[slab]);
      UNROLL for (int line = 0; line < LINES; line++) {
        uint32_t places = kept >> (line / OWN_LINES * 8 + line % OWN_LINES * ACROSS) & ((1 << ACROSS) - 1);
        if (!places) continue;
        UNROLL for (int place = 0; place < ACROSS; place++) {
          if (!(places >> place & 1)) continue;
          wgmma_fence();
          UNROLL for (int k = 0; k < BLOCK; k += 16) {
            UNROLL for (int slab = 0; slab < 2; slab++) {
              wgmma<T, OTHER_TRANSPOSED, OWN_TRANSPOSED>(of_line(acc[slab], line),
                                                         a.at(slab * SLAB_BYTES, place * BLOCK + k),
                                                         b.at((line * ACROSS + place) * BLOCK_BYTES, k));
            }
          }
          wgmma_commit();
        }
      }
      wgmma_wait<0>();
      UNROLL for (int slab = 0; slab < 2; slab++) pin_registers(acc[slab]);
      release_stage<true>(stages, SWEEP_PEERS);
      if (SKIPS && (kept & TILE_ENDS)) break;
    }
  }

  // ptxas lets products that may be skipped overlap only if their accumulators last came from a product.
  DEVICE void add_zeros(tile_acc &acc) const {
    const uint64_t nothing = core_matrix_descriptor(zeros, 0, 0);
    UNROLL for (int slab = 0; slab < 2; slab++) pin_registers(acc[slab]);
    wgmma_fence();
    UNROLL for (int slab = 0; slab < 2; slab++) {
      UNROLL for (int line = 0; line < LINES; line++) wgmma<T>(of_line(acc[slab], line), nothing, nothing);
    }
    wgmma_commit();
    wgmma_wait<0>();
    UNROLL for (int slab = 0; slab < 2; slab++) pin_registers(acc[slab]);
  }

  DEVICE void compute(const product_tile &tile) {
    const int consumer = warp / 4;
    tile_acc acc;
    init_acc<T, SWEEP_HEIGHT>(p, tile, acc);
    add_zeros(acc);
    with_directions(params, [&](auto other, auto own) { multiply<other.value, own.value>(acc); });
    box{all, store_buffers + consumer * box::BYTES, 1 + consumer}.store(tile, consumer * CONSUMER_WIDTH, acc);
  }

  DEVICE void run() {
    if (warp == 0) store_shared(zeros + 4 * thread_index(), 0);
    fence_proxy_async();
    start_block(stages, SWEEP_PRODUCERS, CONSUMERS * pipeline::releases_by_all(SWEEP_PEERS), SWEEP_PEERS);
    if (warp >= 4 * CONSUMERS) {
      for_each_tile([&](const product_tile &tile) { load(tile); });
      return stages.wait_for_releases();
    }
    for_each_tile([&](const product_tile &tile) { compute(tile); });
    if (thread_index() % WARPGROUP == 0) tma_store_wait<0>();
  }
};

#define SWEEP_KERNEL(T, block)                                                    \
  KERNEL(sm90_block_sweep_##block##_##T, sm90_product_params, SWEEP_THREADS, 1) { \
    sweep_kernel<T, block>{params}.run();                                         \
  }
FOR_16_BIT(SWEEP_KERNEL, 16)
FOR_16_BIT(SWEEP_KERNEL, 32)
FOR_16_BIT(SWEEP_KERNEL, 64)
