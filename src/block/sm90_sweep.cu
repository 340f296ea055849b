// Products with small packed blocks on Hopper. Fetching `other` anew for each line would swamp L2, so a tile
// has SWEEP_HEIGHT of i, and sweeps all of k as a dense product would. The blocks of a cluster take
// neighbouring i, and share those loads. Only the kept blocks are fetched and multiplied: each stage comes
// with a bit for each place that a block can have.
#include "block/sm90_parts.cuh"
#include "cuda/device/ptx/vote.cuh"

// The next 32 entries of a line, one to a lane.
template <int ACROSS>
struct entry_window {
  const layout_entry *next = nullptr;
  int left = 0;
  layout_entry mine;

  DEVICE void read() {
    const int lane = thread_index() % WARP;
    mine = lane < left ? load_global(next + lane) : layout_entry{INT32_MAX, 0};
  }

  // Afterwards it holds the line's blocks among the ACROSS places from `index`.
  DEVICE void move_to(int index) {
    if (shuffle(mine.index, WARP - ACROSS) >= index) return;
    next += WARP - ACROSS, left -= WARP - ACROSS;
    read();
  }
};

template <class T, int BLOCK>
struct sweep_kernel {
  static constexpr int LINES = SWEEP_HEIGHT / BLOCK, OWN_LINES = LINES / SWEEP_LOADERS;
  static constexpr int ACROSS = SWEEP_DEPTH / BLOCK, BLOCK_BYTES = 2 * BLOCK * BLOCK;
  static constexpr int SLAB_BYTES = 64 * SWEEP_DEPTH * 2, OTHER_BYTES = SWEEP_WIDTH * SWEEP_DEPTH * 2;
  static constexpr int CONSUMERS = SWEEP_WIDTH / CONSUMER_WIDTH;
  using box = outbox<T, SWEEP_HEIGHT>;
  using tile_sums = float[2][SWEEP_HEIGHT / 2];

  const sm90_product_params &all;
  const product_params &params = all.common;
  const block_product &p = params.product;

  // A stage is `other` and then every place of a block. Its header has a byte of bits from each loader.
  const shared_address zeros = shared_base(), headers = zeros + 128, outboxes = zeros + SWEEP_EXTRA_BYTES;
  const shared_address first_stage = outboxes + CONSUMERS * box::BYTES;
  ring stages = {headers + SWEEP_STAGES * SWEEP_LOADERS, SWEEP_STAGES};

  // The shuffle tells the compiler that a warp agrees on the role.
  const int warp = shuffle(thread_index() / WARP, 0), peer = block_index() % all.peers;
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
                         {nullptr, task.rank * all.peers + peer, 0, 0, blank}});
    });
  }

  DEVICE const layout_line *line_at(int batch, int head, int index) const {
    return p.layout.lines[p.side] + layout_line_at(&p.layout, p.side, batch, head, index);
  }

  // ---- The loaders. Each warp has a quarter of the lines, and a slab of 64 of j. ----

  DEVICE void load(const product_tile &tile) {
    const int loader = warp % SWEEP_LOADERS, first_j = tile.first_j + 64 * loader;
    const int slot_base = layout_slot_base(&p.layout, tile.head);
    const panel_source<BLOCK> own(all.own_map, p.own, params.own_runs, tile.batch);
    const other_panel<SWEEP_DEPTH> other(all, tile.batch, first_j, 64);
    const bool loads_other = other.rows > 0 && (loader & (all.peers - 1)) == peer;
    entry_window<ACROSS> windows[OWN_LINES];
    UNROLL for (int at = 0; at < OWN_LINES; at++) {
      const int index = tile.line.index * LINES + loader * OWN_LINES + at;
      if (index < p.layout.lengths[p.side]) {
        const layout_line line = load_global(line_at(tile.batch, tile.head, index));
        windows[at].next = layout_entries(&p.layout, p.side, tile.batch) + line.first;
        windows[at].left = line.count;
      }
      windows[at].read();
    }

    KEEP_ROLLED for (int step = 0; step < steps; step++, stages.advance()) {
      uint32_t kept = 0, holders[OWN_LINES * ACROSS];
      int bytes = other.bytes();
      UNROLL for (int place = 0; place < OWN_LINES * ACROSS; place++) {
        if (place % ACROSS == 0) windows[place / ACROSS].move_to(step * ACROSS);
        holders[place] = lanes_where(windows[place / ACROSS].mine.index == step * ACROSS + place % ACROSS);
        if (holders[place]) kept |= 1 << place, bytes += BLOCK_BYTES;
      }
      const shared_address stage = first_stage + stages.stage * SWEEP_STAGE_BYTES;
      const shared_address full = stages.full(stages.stage);
      stages.wait_until_empty();
      if (elect_one()) {
        store_shared(headers + stages.stage * SWEEP_LOADERS + loader, uint8_t(kept));
        barrier_arrive_expecting(full, bytes);
        if (loads_other) {
          other.load(stage + loader * SLAB_BYTES, tile.head, first_j, step * SWEEP_DEPTH, 64, full,
                     all.peers > 1 ? (1 << all.peers) - 1 : 0);
        }
      }
      UNROLL for (int place = 0; place < OWN_LINES * ACROSS; place++) {
        if (!holders[place]) continue;
        const int slot = shuffle(windows[place / ACROSS].mine.slot, lowest_lane(holders[place]));
        const shared_address to = stage + OTHER_BYTES + (loader * OWN_LINES * ACROSS + place) * BLOCK_BYTES;
        if (elect_one()) own.load(to, slot_base + slot, 0, 0, BLOCK, full);
      }
    }
  }

  // ---- The consumers ----

  static DEVICE auto &of_line(float *sums, int line) {
    return *reinterpret_cast<float(*)[BLOCK / 2]>(sums + line * BLOCK / 2);
  }

  template <bool OTHER_TRANSPOSED, bool OWN_TRANSPOSED>
  DEVICE void multiply(tile_sums &sums) {
    KEEP_ROLLED for (int step = 0; step < steps; step++) {
      const shared_address stage = first_stage + stages.stage * SWEEP_STAGE_BYTES;
      const panel_operand<SWEEP_DEPTH, OTHER_TRANSPOSED> a(stage + warp / 4 * 2 * SLAB_BYTES, 64);
      const panel_operand<BLOCK, OWN_TRANSPOSED> b(stage + OTHER_BYTES, BLOCK);
      stages.wait_until_full();
      const uint32_t kept = shuffle(load_shared<uint32_t>(headers + stages.stage * SWEEP_LOADERS), 0);
      UNROLL for (int slab = 0; slab < 2; slab++) pin_sums(sums[slab]);
      UNROLL for (int line = 0; line < LINES; line++) {
        uint32_t places = kept >> (line / OWN_LINES * 8 + line % OWN_LINES * ACROSS) & ((1 << ACROSS) - 1);
        if (!places) continue;
        UNROLL for (int place = 0; place < ACROSS; place++) {
          if (!(places >> place & 1)) continue;
          wgmma_begin();
          UNROLL for (int k = 0; k < BLOCK; k += 16) {
            UNROLL for (int slab = 0; slab < 2; slab++) {
              wgmma_oriented<T, OTHER_TRANSPOSED, OWN_TRANSPOSED>(
                  of_line(sums[slab], line), a.at(slab * SLAB_BYTES, place * BLOCK + k),
                  b.at((line * ACROSS + place) * BLOCK_BYTES, k));
            }
          }
          wgmma_commit();
        }
      }
      wgmma_wait<0>();
      UNROLL for (int slab = 0; slab < 2; slab++) pin_sums(sums[slab]);
      release_stage<true>(stages, all.peers);
    }
  }

  // ptxas lets products that may be skipped overlap only if their sums last came from a product.
  DEVICE void add_zeros(tile_sums &sums) const {
    const uint64_t nothing = core_matrix_descriptor(zeros, 0, 0);
    UNROLL for (int slab = 0; slab < 2; slab++) pin_sums(sums[slab]);
    wgmma_begin();
    UNROLL for (int slab = 0; slab < 2; slab++) {
      UNROLL for (int line = 0; line < LINES; line++) wgmma<T>(of_line(sums[slab], line), nothing, nothing);
    }
    wgmma_commit();
    wgmma_wait<0>();
    UNROLL for (int slab = 0; slab < 2; slab++) pin_sums(sums[slab]);
  }

  DEVICE void compute(const product_tile &tile) {
    const int consumer = warp / 4;
    tile_sums sums;
    start_strips<T, SWEEP_HEIGHT>(p, tile, sums);
    add_zeros(sums);
    with_directions(params, [&](auto other, auto own) { multiply<other.value, own.value>(sums); });
    box{all, outboxes + consumer * box::BYTES, 1 + consumer}.store(tile, consumer * CONSUMER_WIDTH, sums);
  }

  DEVICE void run() {
    if (warp == 0) store_shared(zeros + 4 * thread_index(), 0);
    publish_shared_writes();
    start_block(stages, SWEEP_LOADERS, CONSUMERS * ring::releases_by_all(all.peers), all.peers);
    if (warp >= 4 * CONSUMERS) {
      for_each_tile([&](const product_tile &tile) { load(tile); });
      return stages.wait_for_releases();
    }
    for_each_tile([&](const product_tile &tile) { compute(tile); });
    if (thread_index() % WARPGROUP == 0) wait_for_store_reads<0>();
  }
};

#define SWEEP_KERNEL(T, block)                                                    \
  KERNEL(sm90_block_sweep_##block##_##T, sm90_product_params, SWEEP_THREADS, 1) { \
    sweep_kernel<T, block>{params}.run();                                         \
  }
SWEEP_KERNEL(f16, 16)
SWEEP_KERNEL(f16, 32)
SWEEP_KERNEL(bf16, 16)
SWEEP_KERNEL(bf16, 32)
