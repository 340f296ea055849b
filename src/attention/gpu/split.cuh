// Attention of a few queries to many keys, as in decoding. The time goes to reading k and v, so the keys are
// split among enough warps to fill the GPU. A second kernel merges the splits, always in the same order.
//
// A block is one warp. Its 16 rows are the queries of some heads that share a key head:
//
//                       split 0           split 1
//     head 0, query 0 | 16 | 16 | 16 |  | 16 | 16 | 16 |     slices of the kept blocks' keys
//     head 0, query 1 |    |    |    |  |    |    |    |
//     head 1, query 0 |    |    |    |  |    |    |    |
//
// Heads that keep the same blocks read them together, and the others take a pass each.
//
// Shared memory: the rows of q as a slice, and then [SPLIT_STAGES] {a slice of k, a slice of v}
#pragma once

#include "attention/gpu/sm80_slices.cuh"

// Stands in for a warp_tile.
struct query_rows {
  static constexpr int first = 0;
  int batch, queries;

  static DEVICE int row(int half) { return warp_tile::lane() / 4 + 8 * half; }
  DEVICE int token(int half) const { return row(half) % queries; }
  DEVICE int member(int half) const { return row(half) / queries; }  // which of the task's heads
};

template <class T, int SIZE>
struct split_task : sm80_slices<T, SIZE, 1> {
  using base = sm80_slices<T, SIZE, 1>;
  using base::lane, base::p, base::SLICE_BYTES;

  const split_attention_params &params;
  const int split = block_index() % params.splits, task = block_index() / params.splits;
  const int plane = task / params.tasks_per_group, key_head = plane % p.key_heads;
  const int skipped = task % params.tasks_per_group * params.heads_each;
  const int first_head = key_head * p.group + skipped, heads = smaller(params.heads_each, p.group - skipped);
  const int shift = lowest_bit(p.layout.block / 16);  // from blocks to slices
  const query_rows rows = {plane / p.key_heads, p.lengths[BY_ROW]};

  DEVICE int first_slice(int of_split, int entries) const {
    return (int64_t(entries) << shift) * of_split / params.splits;
  }

  DEVICE void copy_queries() const {
    const int row = lane % 16, member = row / rows.queries;
    const uint16_t *from = (const uint16_t *)p.q.data + lane / 16 * 8 +
                           token_offset(&p.q, rows.batch, first_head + member, row % rows.queries);
    UNROLL for (int k = 0; k < SIZE / 16; k++) {
      cp_async(base::piece_of(shared_base(), row, k, lane / 16), from + 16 * k,
               member < heads && 16 * k + lane / 16 * 8 < p.size);
    }
  }

  // Lane h holds the line of head h. Gives the lanes whose split is the same as the leader's.
  DEVICE uint32_t find_alike(entry_span line, int leader, int begin, int end) const {
    bool is_alike = shuffle(line.count, leader) == line.count;
    for (int at = begin >> shift; at << shift < end; at++) {
      const int index = is_alike ? load_global(&line.entries[at].index) : -1;
      is_alike = shuffle(index, leader) == index;
    }
    return warp_ballot(is_alike);
  }

  DEVICE void attend(float (&acc)[SIZE / 2], online_softmax &softmax, const layout_entry *entries, int begin,
                     int end) const {
    auto first_key = [&](int slice) {
      return 16 * (load_global(&entries[slice >> shift].index) << shift | (slice & ((1 << shift) - 1)));
    };
    auto stage = [](unsigned slice) { return shared_base() + (1 + slice % SPLIT_STAGES * 2) * SLICE_BYTES; };
    KEEP_ROLLED for (int ahead = begin, slice = begin + 1 - SPLIT_STAGES; slice < end; ahead++, slice++) {
      if (ahead < end)
        this->copy_pair(stage(ahead), SLICE_BYTES, BY_COLUMN, rows.batch, key_head, first_key(ahead));
      cp_async_commit();
      if (slice < begin) continue;
      cp_async_wait<SPLIT_STAGES - 1>();
      sync_block();
      float scores[8] = {};
      UNROLL for (int k = 0; k < SIZE / 16; k++) {
        uint32_t q[4];
        ldmatrix(q, base::piece_of(shared_base(), lane % 16, k, lane / 16));
        this->score(scores, q, stage(slice), k);
      }
      mask_keys(p, rows, first_key(slice), scores);
      softmax.update_softmax(scores, p.scale_log2);
      softmax.rescale(acc);
      this->multiply_values(acc, scores, stage(slice) + SLICE_BYTES);
      sync_block();
    }
    cp_async_wait<0>();
  }

  DEVICE void store(const float (&acc)[SIZE / 2], const online_softmax &softmax, uint32_t members) const {
    const int64_t first_row = (int64_t(rows.batch) * p.heads + first_head) * rows.queries;
    UNROLL for (int half = 0; half < 2; half++) {
      const float total = sum_of_lanes<4>(softmax.total[half]);
      if (!(members >> rows.member(half) & 1)) continue;
      const int64_t place = (first_row + rows.row(half)) * params.splits + split;
      using pair = packet<float, 2>;
      if (lane % 4 == 0) store_global((pair *)params.weights + place, pair{{softmax.reference[half], total}});
      pair *sums = (pair *)(params.sums + place * SIZE) + lane % 4;
      UNROLL for (int at = 0; at < SIZE / 2; at += 4)
          store_global(sums + at, pair{{acc[at + 2 * half], acc[at + 2 * half + 1]}});
    }
  }

  DEVICE void run() const {
    copy_queries();
    const int head = first_head + lane % heads;
    const float blank = p.layout.lines[BY_ROW][layout_line_at(&p.layout, BY_ROW, rows.batch, head, 0)].blank;
    const entry_span line = visible_entries(&p, BY_ROW, rows.batch, head, 0, rows.queries);
    const layout_entry *entries = layout_entries(&p.layout, BY_ROW, rows.batch);
    KEEP_ROLLED for (uint32_t waiting = (1U << heads) - 1; waiting;) {
      const int leader = lowest_bit(waiting), count = shuffle(line.count, leader);
      const int begin = first_slice(split, count), end = first_slice(split + 1, count);
      const uint32_t members = find_alike(line, leader, begin, end) & waiting;
      float acc[SIZE / 2] = {};
      online_softmax softmax;
      softmax.start(blank);
      attend(acc, softmax, entries + shuffle(int(line.entries - entries), leader), begin, end);
      store(acc, softmax, members);
      waiting ^= members;
    }
  }
};

// A warp takes MERGE_COLUMNS of one query's result. Lane 4g + t adds piece t of every eighth split from g on.
template <class T>
DEVICE void merge_splits(const split_attention_params &params) {
  const attention_problem &p = params.problem;
  const int size = padded_head_size(&p), blocks_each = size / (MERGE_COLUMNS * MERGE_WARPS);
  const int lane = warp_tile::lane(), row = block_index() / blocks_each;
  const int column =
      (block_index() % blocks_each * MERGE_WARPS + thread_index() / WARP) * MERGE_COLUMNS + lane % 4 * 4;
  const auto *weights = (const packet<float, 2> *)params.weights + int64_t(row) * params.splits;
  const float *sums = params.sums + int64_t(row) * params.splits * size + column;

  float top = -FLT_MAX, total = 0;
  for (int split = lane; split < params.splits; split += WARP)
    top = fmaxf(top, load_global(weights + split).at[0]);
  UNROLL for (int distance = 1; distance < WARP; distance *= 2) top =
      fmaxf(top, shuffle(top, lane ^ distance));

  constexpr int AT_ONCE = 8;  // loads in flight
  packet<float, 4> sum = {};
  KEEP_ROLLED for (int first = lane / 4; first < params.splits; first += 8 * AT_ONCE) {
    packet<float, 2> weight[AT_ONCE] = {};
    packet<float, 4> part[AT_ONCE] = {};
    UNROLL for (int at = 0, split = first; at < AT_ONCE; at++, split += 8) {
      weight[at].at[0] = top;
      if (split >= params.splits) continue;
      weight[at] = load_global(weights + split);
      part[at] = load_global((const packet<float, 4> *)(sums + split * size));
    }
    UNROLL for (int at = 0; at < AT_ONCE; at++) {
      const float factor = fast_exp2(weight[at].at[0] - top);
      total += factor * weight[at].at[1];
      UNROLL for (int each = 0; each < 4; each++) sum.at[each] += factor * part[at].at[each];
    }
  }
  UNROLL for (int distance = 4; distance < WARP; distance *= 2) {
    total += shuffle(total, lane ^ distance);
    UNROLL for (float &each : sum.at) each += shuffle(each, lane ^ distance);
  }

  if (lane >= 4 || column >= p.size) return;
  const int query = row % p.lengths[BY_ROW], plane = row / p.lengths[BY_ROW];
  const int batch = plane / p.heads, head = plane % p.heads;
  const float factor = total == 0 ? 0 : fast_reciprocal(total);
  using piece = packet<uint32_t, 2>;
  store_global((piece *)((uint16_t *)p.o.data + token_offset(&p.o, batch, head, query) + column),
               piece{{round_pair<T>(sum.at[0] * factor, sum.at[1] * factor),
                      round_pair<T>(sum.at[2] * factor, sum.at[3] * factor)}});
  if (p.lse.data && column == 0)
    store_global((float *)p.lse.data + token_offset(&p.lse, batch, head, query), (top + log2f(total)) * LN_2);
}

// On a short cache these kernels leave device memory almost idle. So on Hopper the next layer may start, and
// fetch its weights meanwhile.
template <bool DEPENDENT>
DEVICE void follow_previous_kernel() {
  if constexpr (DEPENDENT) {
    allow_next_kernel();
    wait_for_previous_kernel();
  }
}

#define SPLIT_KERNEL(arch, T, size)                                                  \
  KERNEL(sm##arch##_attention_split_##size##_##T, split_attention_params, WARP, 1) { \
    follow_previous_kernel<arch == 90>();                                            \
    split_task<T, size>{{params.problem}, params}.run();                             \
  }

#define SPLIT_KERNELS(T, arch)                                                              \
  SPLIT_KERNEL(arch, T, 64)                                                                 \
  SPLIT_KERNEL(arch, T, 128)                                                                \
  SPLIT_KERNEL(arch, T, 256)                                                                \
  KERNEL(sm##arch##_attention_merge_##T, split_attention_params, (MERGE_WARPS * WARP), 1) { \
    follow_previous_kernel<arch == 90>();                                                   \
    merge_splits<T>(params);                                                                \
  }
