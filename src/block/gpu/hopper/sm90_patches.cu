// Sampled products (sdd) with small blocks that lie close together, on Hopper. Gathering `other` for each
// line would swamp L2. So this computes whole patches of the result densely, skips those that have no block,
// and stores only the kept blocks of the rest.
//
// A patch is the tile of sm90_sweep.cu: SWEEP_HEIGHT of i by SWEEP_WIDTH of j, half of it to each consumer.
//
// Warps:
//   warpgroups 0 and 1   consumers
//   the next warp        the producer, which looks up each patch's blocks, and issues the TMA loads
// The two blocks of a cluster take neighbouring i, and share `other` by multicast.
//
// Shared memory:
//   store buffers   [consumers][2][STORE_BUFFER_BYTES]
//   stages          [stages] of `other` [SWEEP_WIDTH][SWEEP_DEPTH] and `own` [SWEEP_HEIGHT][SWEEP_DEPTH]
//   line_info       [2 * stages][MAX_LINES], which tells the consumers where a patch's blocks go
//   mbarriers       [stages] {full, empty}
#include "block/gpu/hopper/mainloop.cuh"

// What one line keeps of a patch.
struct alignas(16) line_info {
  int batch;  // negative after the last patch
  int first_slot;
  uint32_t kept;  // a bit for each place

  DEVICE int slot_at(int place) const {
    return kept >> place & 1 ? first_slot + popcount(kept & ((1U << place) - 1)) : -1;
  }
};

template <class T>
struct patches_kernel {
  static constexpr int HALF_BYTES = CONSUMER_WIDTH * SWEEP_DEPTH * 2,
                       CONSUMERS = SWEEP_WIDTH / CONSUMER_WIDTH;
  static constexpr int MAX_LINES = SWEEP_HEIGHT / 16;
  static_assert(2 * SWEEP_STAGES * (MAX_LINES * sizeof(line_info) + 8) <= SWEEP_EXTRA_BYTES);
  using box = tile_epilogue<T, SWEEP_HEIGHT>;
  using tile_acc = float[2][SWEEP_HEIGHT / 2];

  const sm90_product_params &all;
  const product_params &params = all.common;
  const block_product &p = params.product;

  // The producer can be at most SWEEP_STAGES patches ahead of the consumers. With room for twice as many, a
  // line_info is never overwritten while it is in use.
  const shared_address store_buffers = shared_base(), first_stage = store_buffers + CONSUMERS * box::BYTES;
  const shared_address infos = first_stage + SWEEP_STAGES * SWEEP_STAGE_BYTES;
  pipeline stages = {infos + 2 * SWEEP_STAGES * MAX_LINES * int(sizeof(line_info)), SWEEP_STAGES};
  unsigned patches = 0;

  const int warp = uniform_warp_index(), peer = block_index() % 2;
  const int shift = p.layout.block == 16 ? 4 : 5, lines = SWEEP_HEIGHT >> shift;
  const int steps = int(divide_up(p.other.shape[3], SWEEP_DEPTH));

  DEVICE shared_address info_at(int line) const {
    return infos + (patches % (2 * SWEEP_STAGES) * MAX_LINES + line) * sizeof(line_info);
  }

  // ---- The producer ----

  DEVICE line_info look_up(const product_task &task, int index) const {
    if (index >= p.layout.lengths[BY_ROW]) return {task.batch, 0, 0};
    const layout_line line =
        load_global(p.layout.lines[BY_ROW] + layout_line_at(&p.layout, BY_ROW, task.batch, task.head, index));
    const layout_entry *entries = layout_entries(&p.layout, BY_ROW, task.batch);
    const int places = SWEEP_WIDTH >> shift, first_place = task.part * places, end = line.first + line.count;
    int first = line.first;
    KEEP_ROLLED for (int high = end; first < high;) {
      const int middle = first + (high - first) / 2;
      load_global(&entries[middle].index) < first_place ? first = middle + 1 : high = middle;
    }
    uint32_t kept = 0;
    KEEP_ROLLED for (int at = first; at < end; at++) {
      const int place = load_global(&entries[at].index) - first_place;
      if (place >= places) break;
      kept |= 1U << place;
    }
    return {task.batch, layout_slot_base(&p.layout, task.head) + first, kept};
  }

  // Lanes hold the lines of both blocks. The lane that will fill the stage writes them all, so that its
  // arrival alone publishes them.
  DEVICE void write_infos(const line_info &info) {
    KEEP_ROLLED for (int line = 0; line < lines; line++) {
      const int lane = peer * lines + line;
      const line_info own = {info.batch, shuffle(info.first_slot, lane), shuffle(info.kept, lane)};
      if (elect_one()) store_shared(info_at(line), own);
    }
    patches++;
  }

  DEVICE void load(const product_task &task) {
    const int lane = thread_index() % WARP;
    const line_info info = look_up(task, lane < 2 * lines ? task.rank * 2 * lines + lane : INT32_MAX);
    if (!warp_ballot(info.kept != 0)) return;
    write_infos(info);

    // TMA is slow to fill rows with zeros, so a panel past the end repeats the first.
    int i = (task.rank * 2 + peer) * SWEEP_HEIGHT, j = task.part * SWEEP_WIDTH + peer * CONSUMER_WIDTH;
    i = i < p.own.shape[2] ? i : 0, j = j < p.other.shape[2] ? j : 0;
    const panel_source<SWEEP_DEPTH> own(all.own_map, p.own, params.own_runs, task.batch);
    const panel_source<SWEEP_DEPTH> other(all.other_map, p.other, params.other_runs, task.batch);
    KEEP_ROLLED for (int k = 0; k < steps * SWEEP_DEPTH; k += SWEEP_DEPTH, stages.advance()) {
      if (!elect_one()) continue;
      const shared_address to = first_stage + stages.stage * SWEEP_STAGE_BYTES;
      const shared_address full = stages.acquire(SWEEP_STAGE_BYTES);
      other.load(to + peer * HALF_BYTES, task.head, j, k, CONSUMER_WIDTH, full, 0b11);
      own.load(to + 2 * HALF_BYTES, task.head, i, k, SWEEP_HEIGHT, full);
    }
    sync_warp();
  }

  DEVICE void load_all() {
    for_each_task(all, [&](const product_task &task) { load(task); });
    write_infos({-1, 0, 0});
    if (elect_one()) stages.acquire(0);
    stages.advance();
    stages.wait_for_releases();
  }

  // ---- The consumers ----

  template <bool OTHER_TRANSPOSED, bool OWN_TRANSPOSED>
  DEVICE void multiply(tile_acc &acc) {
    const panel_operand<SWEEP_DEPTH, OTHER_TRANSPOSED> a(first_stage + warp / 4 * HALF_BYTES, 64);
    const panel_operand<SWEEP_DEPTH, OWN_TRANSPOSED> b(first_stage + 2 * HALF_BYTES, SWEEP_HEIGHT);
    KEEP_ROLLED for (int step = 0; step < steps; step++) {
      multiply_stage<T, true>(acc, stages, 2, a, stages.stage * SWEEP_STAGE_BYTES, b,
                              stages.stage * SWEEP_STAGE_BYTES);
    }
  }

  DEVICE void compute_all() {
    const int consumer = warp / 4, inside = p.layout.block - 1;
    for (;; patches++) {
      stages.wait_until_full();
      const int batch = shuffle(load_shared<int>(info_at(0)), 0);
      if (batch < 0) break;
      tile_acc acc = {};
      with_directions(params, [&](auto other, auto own) { multiply<other.value, own.value>(acc); });
      box{all, store_buffers + consumer * box::BYTES, 1 + consumer}.store(
          batch, consumer * CONSUMER_WIDTH, acc, false, [&](int i, int j) {
            return out_place{load_shared<line_info>(info_at(i >> shift)).slot_at(j >> shift), i & inside,
                             j & inside};
          });
    }
    release_stage<true>(stages, 2);
    for_each_task(all, [&](const product_task &task) {
      if (peer == 0) task.blank_spares<T>(params, thread_index(), CONSUMERS * WARPGROUP);
    });
  }

  DEVICE void run() {
    start_block(stages, 1, CONSUMERS * pipeline::releases_by_all(2), 2);
    warp == 4 * CONSUMERS ? load_all() : compute_all();
  }
};

KERNEL(sm90_block_patches_f16, sm90_product_params, PATCH_THREADS, 1) { patches_kernel<f16>{params}.run(); }
KERNEL(sm90_block_patches_bf16, sm90_product_params, PATCH_THREADS, 1) { patches_kernel<bf16>{params}.run(); }
