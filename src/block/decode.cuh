// Packed blocks times a few tokens. The blocks go straight from global memory into mma: a sum does not care
// how k is permuted, so each lane loads one run of adjacent k from both operands. A GPU block has DECODE_ROWS
// of a line, and its warps share out the line's length.
#pragma once

#include "block/tile.cuh"
#include "cuda/device/ptx/bulk.cuh"
#include "cuda/device/ptx/mma.cuh"

// A step is 8 * WORDS of k.
template <class T, int WORDS, bool IS_DEPENDENT>
struct decode_kernel {
  using run = packet<uint32_t, WORDS>;
  static constexpr int DEPTH = 8 * WORDS, TOGETHER = WORDS == 2 ? 4 : 3;

  const decode_params &params;
  const block_product &p = params.common.product;
  const int block = p.layout.block, strips = block / DECODE_ROWS;
  const product_task task = {params.common, block_index() / strips};
  const int first_i = block_index() % strips * DECODE_ROWS, first_j = task.part * DECODE_TOKENS;
  const int warps = block_threads() / WARP, warp = thread_index() / WARP, lane = thread_index() % WARP;

  // A packed weight never changes, so it can be on its way while the previous kernel is still writing x.
  DEVICE void prefetch() const {
    const layout_line *line = p.layout.queues[BY_ROW] + task.rank;
    const int first = int(load_weight(reinterpret_cast<const uint32_t *>(&line->first)));
    const int count = int(load_weight(reinterpret_cast<const uint32_t *>(&line->count)));
    for (int at = thread_index(); at < count && at < params.early_blocks; at += block_threads())
      prefetch_to_l2(address_in<T>(p.own, 0, first + at, first_i, 0), 2 * DECODE_ROWS * block);
  }

  // A warp keeps to one step of the blocks that it takes. Its lanes hold their entries.
  DEVICE void multiply(float (&sums)[4], const line_work &line) const {
    const int steps = block / DEPTH, stride = warps / steps, k = warp % steps * DEPTH + lane % 4 * 2 * WORDS;
    const int x_end = first_j + lane / 4 < p.other.shape[2] ? int(p.other.shape[3]) - k : 0;
    const uint16_t *weights = address_in<T>(p.own, task.batch, line.slot_base, first_i + lane / 4, k);
    const uint16_t *x = address_in<T>(p.other, task.batch, task.head, first_j + lane / 4, k);
    KEEP_ROLLED for (int first = warp / steps; first < line.count; first += WARP * stride) {
      const int count = int(smaller(WARP, (line.count - first + stride - 1) / stride));
      const layout_entry mine = load_global(line.entries + first + (lane < count ? lane * stride : 0));
      KEEP_ROLLED for (int done = 0; done < count; done += TOGETHER) {
        run upper[TOGETHER], lower[TOGETHER], inputs[TOGETHER] = {};
        UNROLL for (int at = 0; at < TOGETHER; at++) {
          const uint16_t *from = weights + shuffle(mine.slot, (done + at) % WARP) * p.own.strides[1];
          const int x_k = shuffle(mine.index, (done + at) % WARP) * block;
          upper[at] = load_global(reinterpret_cast<const run *>(from));
          lower[at] = load_global(reinterpret_cast<const run *>(from + 8 * p.own.strides[2]));
          if (x_k < x_end) inputs[at] = load_global(reinterpret_cast<const run *>(x + x_k));
        }
        UNROLL for (int at = 0; at < TOGETHER; at++) {
          if (done + at >= count) break;
          UNROLL for (int word = 0; word < WORDS; word += 2) {
            mma<T>(sums,
                   {upper[at].at[word], lower[at].at[word], upper[at].at[word + 1], lower[at].at[word + 1]},
                   {inputs[at].at[word], inputs[at].at[word + 1]});
          }
        }
      }
    }
  }

  DEVICE void add_warps(const float (&sums)[4], const line_work &line) const {
    auto partial = [](int of_warp, int i, int j) {
      return shared_base() + 4 * ((of_warp * DECODE_TOKENS + j) * DECODE_ROWS + i);
    };
    UNROLL for (int at = 0; at < 4; at++) {
      store_shared(partial(warp, lane / 4 + at / 2 * 8, lane % 4 * 2 + at % 2), sums[at]);
    }
    sync_block();
    const int own_i = thread_index() % DECODE_ROWS, own_j = thread_index() / DECODE_ROWS;
    const int i = line.index * block + first_i + own_i, j = first_j + own_j;
    if (own_j >= DECODE_TOKENS || i >= p.out.shape[2] || j >= p.out.shape[3]) return;
    float total[1] = {starting_sum<T>(p, line, i)};
    for (int each = 0; each < warps; each++) total[0] += load_shared<float>(partial(each, own_i, own_j));
    activate(total, p.activation);
    store_global(address_in<T>(p.out, task.batch, task.head, i, j), from_float<T>(total[0]));
  }

  DEVICE void compute() const {
    if constexpr (IS_DEPENDENT) {
      allow_next_kernel();
      if (params.early_blocks > 0 && task.part == 0) prefetch();
      wait_for_previous_kernel();
    }
    const line_work line = layout_work(&p.layout, p.side, task.batch, task.head, task.rank);
    float sums[4] = {};
    multiply(sums, line);
    add_warps(sums, line);
  }
};

#define DECODE_KERNEL(version, T, depth)                                                       \
  KERNEL(sm##version##_block_decode_##depth##_##T, decode_params, DECODE_MAX_WARPS *WARP, 3) { \
    decode_kernel<T, depth / 8, version == 90>{params}.compute();                              \
  }
#define DECODE_KERNELS(version)   \
  DECODE_KERNEL(version, f16, 16) \
  DECODE_KERNEL(version, f16, 32) DECODE_KERNEL(version, bf16, 16) DECODE_KERNEL(version, bf16, 32)
