// Packed blocks times a few tokens. The blocks go straight from global memory into mma: a sum does not care
// how k is permuted, so each lane loads one run of adjacent k from both operands. A GPU block has DECODE_ROWS
// of a line, and its warps share out the line's length.
#include "block/tile.cuh"
#include "cuda/device/ptx/mma.cuh"

// A step is 8 * WORDS of k.
template <class T, int WORDS>
DEVICE void decode(const product_params &params) {
  using run = packet<uint32_t, WORDS>;
  constexpr int DEPTH = 8 * WORDS, TOGETHER = 4;
  const block_product &p = params.product;
  const int block = p.layout.block, strips = block / DECODE_ROWS, steps_per_block = block / DEPTH;
  const product_task task(params, block_index() / strips);
  const line_work line = layout_work(&p.layout, p.side, task.batch, task.head, task.rank);
  const int warp = thread_index() / WARP, g = thread_index() % WARP / 4, t = thread_index() % 4;
  const int first_i = block_index() % strips * DECODE_ROWS, first_j = task.part * DECODE_TOKENS;
  const int steps = line.count * steps_per_block;

  float sums[4] = {};
  for (int first = warp; first < steps; first += TOGETHER * DECODE_WARPS) {
    layout_entry entries[TOGETHER];
    UNROLL for (int at = 0; at < TOGETHER; at++) {
      entries[at] =
          load_global(line.entries + int(smaller(first + at * DECODE_WARPS, steps - 1)) / steps_per_block);
    }
    run upper[TOGETHER] = {}, lower[TOGETHER] = {}, x[TOGETHER] = {};
    UNROLL for (int at = 0; at < TOGETHER; at++) {
      if (first + at * DECODE_WARPS >= steps) continue;
      const int k = warp % steps_per_block * DEPTH + 2 * WORDS * t, x_k = entries[at].index * block + k;
      const uint16_t *weights =
          address_in<T>(p.own, task.batch, line.slot_base + entries[at].slot, first_i + g, k);
      upper[at] = load_global(reinterpret_cast<const run *>(weights));
      lower[at] = load_global(reinterpret_cast<const run *>(weights + 8 * p.own.strides[2]));
      if (first_j + g >= p.other.shape[2] || x_k >= p.other.shape[3]) continue;
      x[at] = load_global(
          reinterpret_cast<const run *>(address_in<T>(p.other, task.batch, task.head, first_j + g, x_k)));
    }
    UNROLL for (int at = 0; at < TOGETHER; at++) {
      UNROLL for (int word = 0; word < WORDS; word += 2) {
        mma<T>(sums, {upper[at].at[word], lower[at].at[word], upper[at].at[word + 1], lower[at].at[word + 1]},
               {x[at].at[word], x[at].at[word + 1]});
      }
    }
  }

  auto partial = [](int of_warp, int i, int j) {
    return shared_base() + 4 * ((of_warp * DECODE_TOKENS + j) * DECODE_ROWS + i);
  };
  UNROLL for (int at = 0; at < 4; at++) store_shared(partial(warp, g + at / 2 * 8, 2 * t + at % 2), sums[at]);
  sync_block();
  const int own_i = thread_index() % DECODE_ROWS, own_j = thread_index() / DECODE_ROWS;
  const int i = line.index * block + first_i + own_i, j = first_j + own_j;
  if (own_j >= DECODE_TOKENS || i >= p.out.shape[2] || j >= p.out.shape[3]) return;
  float total[1] = {starting_sum<T>(p, line, i)};
  UNROLL for (int each = 0; each < DECODE_WARPS; each++) total[0] +=
      load_shared<float>(partial(each, own_i, own_j));
  activate(total, p.activation);
  store_global(address_in<T>(p.out, task.batch, task.head, i, j), from_float<T>(total[0]));
}

#define DECODE_KERNEL(T, depth)                                                    \
  KERNEL(sm80_block_decode_##depth##_##T, product_params, DECODE_WARPS *WARP, 3) { \
    decode<T, depth / 8>(params);                                                  \
  }
DECODE_KERNEL(f16, 16)
DECODE_KERNEL(f16, 32)
DECODE_KERNEL(bf16, 16)
DECODE_KERNEL(bf16, 32)
