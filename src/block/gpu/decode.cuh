// Packed blocks times a few tokens, where only the time to read the blocks counts.
//
// A thread block computes DECODE_ROWS of one line for DECODE_TOKENS. Think of the line's kept blocks as laid
// end to end. A step is 64 bytes along them, and the warps take the steps in turn:
//
//                      one step
//                +----+----+----+----+
//     row g      | t0 | t1 | t2 | t3 |    lane 4g + t loads a run of 16 bytes from each of two rows
//     row g + 8  | t0 | t1 | t2 | t3 |
//                +----+----+----+----+
//
// The runs go straight from global memory into mma, with no shuffle. That works because a sum does not care
// how k is permuted, as long as x is permuted alike.
//
// Shared memory: only the [warps][DECODE_TOKENS][DECODE_ROWS] partial accumulators, which are added in order.
#pragma once

#include "block/gpu/tile.cuh"

template <class T, bool IS_DEPENDENT>
struct decode_kernel {
  using run = packet<uint32_t, 4>;
  static constexpr int RUN = 16 / sizeof(stored_as<T>), TOGETHER = 3;

  // For each 8 rows. In 16 bits they are laid out as for mma; in fp32, a lane has a share of every token's.
  using lane_acc = float[2][is_fp32<T> ? DECODE_TOKENS : 4];

  const product_params &params;
  const block_product &p = params.product;
  const int block = p.layout.block, row_groups = block / DECODE_ROWS;
  const int shift = 4 + (block > 16) + (block > 32) + (block > 64);  // divides by the block
  const product_task task = {params, block_index() / row_groups};
  const int first_i = block_index() % row_groups * DECODE_ROWS, first_j = task.part * DECODE_TOKENS;
  const int warps = block_threads() / WARP, warp = uniform_warp_index();
  const int g = thread_index() % WARP / 4, t = thread_index() % 4;
  const int token = int(smaller(first_j + (is_fp32<T> ? 0 : g), p.other.shape[2] - 1));
  const stored_as<T> *const x_row = address_in<T>(p.other, task.batch, task.head, token, 0);

  static DEVICE int read_early(const int32_t &from) {
    return int(load_early(reinterpret_cast<const uint32_t *>(&from)));
  }

  // This lane's place along the line's kept blocks.
  DEVICE int place_in(int step) const { return (4 * step + t) * RUN; }

  // Lane 4g + t reads the entry for step g of a round.
  DEVICE layout_entry read_entry(const layout_entry *entries, int count, int first_step) const {
    const int at = place_in(first_step + g * warps) >> shift;
    entries += at < count ? at : count - 1;
    return {read_early(entries->index), read_early(entries->slot)};
  }

  // A lane whose k is negative has nothing to add.
  DEVICE void add(lane_acc &acc, const run (&weights)[TOGETHER][2], const int (&k)[TOGETHER]) const {
    UNROLL for (int turn = 0; turn < (is_fp32<T> ? DECODE_TOKENS : 1); turn++) {
      if (turn > 0 && first_j + turn >= p.other.shape[2]) break;
      run x[TOGETHER];
      UNROLL for (int at = 0; at < TOGETHER; at++) {
        x[at] = load_global(
            reinterpret_cast<const run *>(x_row + turn * p.other.strides[2] + (k[at] < 0 ? 0 : k[at])));
      }
      UNROLL for (int each = 0; each < 2 * TOGETHER; each++) {
        const int at = each / 2;
        uint32_t a[4], b[4];
        UNROLL for (int word = 0; word < 4; word++) {
          a[word] = k[at] < 0 ? 0 : x[at].at[word], b[word] = k[at] < 0 ? 0 : weights[at][each % 2].at[word];
        }
        UNROLL for (int word = 0; word < 4; word += is_fp32<T> ? 1 : 2) {
          if constexpr (is_fp32<T>) {
            acc[each % 2][turn] += bits_to_float(a[word]) * bits_to_float(b[word]);
          } else {
            mma<T>(acc[each % 2], {a[word], 0, a[word + 1], 0}, {b[word], b[word + 1]});
          }
        }
      }
    }
  }

  // A packed weight never changes, so its first round is fetched while the previous kernel is still writing
  // x. Steps past the line's end read its last block again: under a condition, the loads would go one by one.
  DEVICE void multiply(lane_acc &acc, const layout_entry *entries, int count) const {
    const stored_as<T> *row =
        address_in<T>(p.own, task.batch, layout_slot_base(&p.layout, task.head), first_i + g, 0);
    const int length = count * block;
    layout_entry next = read_entry(entries, count, warp);
    KEEP_ROLLED for (int step = warp; 4 * RUN * step < length; step += TOGETHER * warps) {
      run weights[TOGETHER][2];
      int k[TOGETHER];
      UNROLL for (int at = 0; at < TOGETHER; at++) {
        const int place = place_in(step + at * warps), within = place & (block - 1);
        const stored_as<T> *from = row + shuffle(next.slot, 4 * at + t) * p.own.strides[1] + within;
        weights[at][0] = load_early(reinterpret_cast<const run *>(from));
        weights[at][1] = load_early(reinterpret_cast<const run *>(from + 8 * p.own.strides[2]));
        k[at] = shuffle(next.index, 4 * at + t) * block + within;
        k[at] = place < length && k[at] < int(p.other.shape[3]) ? k[at] : -1;
      }
      next = read_entry(entries, count, step + TOGETHER * warps);
      if constexpr (IS_DEPENDENT) {
        if (step == warp) wait_for_previous_kernel();
      }
      add(acc, weights, k);
    }
  }

  static DEVICE shared_address partial(int of_warp, int i, int j) {
    return shared_base() + 4 * ((of_warp * DECODE_TOKENS + j) * DECODE_ROWS + i);
  }

  DEVICE void store_partials(const lane_acc &acc) const {
    UNROLL for (int each = 0; each < (is_fp32<T> ? 2 * DECODE_TOKENS : 4); each++) {
      const int half = each % 2, at = each / 2;
      float sum = acc[half][at];
      if constexpr (is_fp32<T>) {
        UNROLL for (int gap = 1; gap < 4; gap *= 2) sum += shuffle(sum, 4 * g + (t ^ gap));
        if (t == 0) store_shared(partial(warp, 8 * half + g, at), sum);
      } else {
        store_shared(partial(warp, 8 * half + 2 * t + at, g), sum);
      }
    }
  }

  DEVICE void add_warps(const line_work &line) const {
    const int own_i = thread_index() % DECODE_ROWS, own_j = thread_index() / DECODE_ROWS;
    const int i = line.index * block + first_i + own_i, j = first_j + own_j;
    if (own_j >= DECODE_TOKENS || i >= p.out.shape[2] || j >= p.out.shape[3]) return;
    float total[1] = {initial_acc<T>(p, line, i)};
    for (int each = 0; each < warps; each++) total[0] += load_shared<float>(partial(each, own_i, own_j));
    activate(total, p.activation);
    store_global(address_in<T>(p.out, task.batch, task.head, i, j), from_float<T>(total[0]));
  }

  DEVICE void compute() const {
    if constexpr (IS_DEPENDENT) {
      allow_next_kernel();
      if (!p.is_weight) wait_for_previous_kernel();
    }
    const layout_line *queued =
        p.layout.queues[p.side] + layout_line_at(&p.layout, p.side, task.batch, task.head, task.rank);
    const run words = load_early(reinterpret_cast<const run *>(queued));
    layout_line line;
    memcpy(&line, &words, sizeof line);
    lane_acc acc = {};
    const int count = shuffle(line.count, 0);
    if (count > 0) multiply(acc, layout_entries(&p.layout, p.side, task.batch) + line.first, count);
    if constexpr (IS_DEPENDENT) wait_for_previous_kernel();  // for a warp that had no step
    store_partials(acc);
    sync_block();
    add_warps({nullptr, line.index, 0, 0, line.blank});
  }
};

#define DECODE_KERNEL(version, suffix, T, residents)                                               \
  KERNEL(sm##version##_block_decode_##suffix, product_params, DECODE_MAX_WARPS *WARP, residents) { \
    decode_kernel<T, (version) == 90>{params}.compute();                                           \
  }
#define DECODE_KERNELS(version)       \
  DECODE_KERNEL(version, f16, f16, 3) \
  DECODE_KERNEL(version, bf16, bf16, 3) DECODE_KERNEL(version, f32, float, 2)
