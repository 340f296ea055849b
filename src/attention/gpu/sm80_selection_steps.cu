// The small kernels of a selection: the blocks' means, and the steps from scores to a mask.
#include "attention/gpu/selection_params.h"
#include "attention/gpu/warp_tile.cuh"

// A thread has eight columns of one block.
template <class T>
DEVICE void pool(const pooling &job) {
  using piece = packet<uint32_t, 4>;
  constexpr int IN_FLIGHT = 16;
  const int pieces = int(job.to.shape[3]) / 8, blocks = int(job.to.shape[2]), heads = int(job.to.shape[1]);
  const int64_t item = int64_t(block_index()) * POOL_THREADS + thread_index();
  const int index = int(item / pieces % blocks), plane = int(item / pieces / blocks), batch = plane / heads;
  if (batch >= job.to.shape[0]) return;
  const uint16_t *from =
      (const uint16_t *)job.from.data + token_offset(&job.from, batch, plane % heads, 0) + item % pieces * 8;
  float sums[8] = {}, count = 0;
  KEEP_ROLLED for (int first = index * job.block; first < (index + 1) * job.block; first += IN_FLIGHT) {
    uint32_t real = 0;
    piece loaded[IN_FLIGHT];
    UNROLL for (int at = 0; at < IN_FLIGHT; at++) real |=
        (first + at < job.from.shape[2] && is_real_token(&job.mask, batch, first + at)) << at;
    UNROLL for (int at = 0; at < IN_FLIGHT; at++) loaded[at] =
        real >> at & 1 ? load_global((const piece *)(from + (first + at) * job.from.strides[2])) : piece{};
    UNROLL for (const piece &token : loaded) {
      UNROLL for (int at = 0; at < 8; at++) sums[at] += widen<T>(uint16_t(token.at[at / 2] >> at % 2 * 16));
    }
    count += float(popcount(real));
  }
  const float factor = 1 / fmaxf(count, 1);
  piece mean;
  UNROLL for (int at = 0; at < 4; at++) {
    const float low = sums[2 * at] * factor, high = sums[2 * at + 1] * factor;
    mean.at[at] = job.to.dtype == THIN_BF16 ? round_pair<bf16>(low, high) : round_pair<f16>(low, high);
  }
  store_global((piece *)job.to.data + item, mean);
  if (job.log_counts && plane % heads == 0 && item % pieces == 0)
    store_global(log_counts_of(job.log_counts, blocks, batch) + index, log2f(count));
}

KERNEL(sm80_selection_pool_f16, pooling, POOL_THREADS, 1) { pool<f16>(params); }
KERNEL(sm80_selection_pool_bf16, pooling, POOL_THREADS, 1) { pool<bf16>(params); }

// A block is one warp, and so one team.
#define STEP static DEVICE
constexpr int TEAM = WARP;
using scratch = shared_address;
STEP int team_lane() { return thread_index(); }
STEP float team_sum(float value) { return sum_of_lanes<WARP>(value); }
STEP float team_max(float value) {
  UNROLL for (int distance = 1; distance < WARP; distance *= 2) value =
      fmaxf(value, shuffle(value, team_lane() ^ distance));
  return value;
}
STEP float team_read(float value, int lane) { return shuffle(value, lane); }
STEP void team_sync() { sync_warp(); }
STEP float get(scratch from, int at) { return load_shared<float>(from + 4 * at); }
STEP void put(scratch to, int at, float value) { store_shared(to + 4 * at, value); }

#include "attention/format/selection_steps.h"

KERNEL(sm80_selection_step, selection_problem, WARP, 16) {
  run_selection_step(&params, block_index(), shared_base());
}
