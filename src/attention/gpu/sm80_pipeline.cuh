// The cp.async pipeline of the mma attention kernels. Blocks are small, so that an SM runs many.
//
// Warps: up to four, all alike. Each owns 16 tokens, all in one line of the layout. Together they copy the
// next step of the other side's tokens while each multiplies the present one:
//
//                 one step: SLICES slices of 16 streamed tokens
//     warp 0    | 16 x 16 | 16 x 16 |
//     warp 1    | 16 x 16 | 16 x 16 |     scores, in registers
//
// Shared memory:
//   streamed slices   [2 stages][2 operands][SLICES]
//   own slices        [warps][2 operands], only in the backward pass
//   statistics        [2 stages][32] {lse, delta}, likewise
#pragma once

#include "attention/gpu/sm80_slices.cuh"

struct pipeline_step {
  int firsts[2];  // each slice's first token; one that the line lacks starts past the end
  int stage;
};

template <class T, int SIDE, int SIZE>
struct sm80_pipeline : sm80_slices<T, SIZE, SM80_SLICES(SIZE)> {
  static constexpr int SLICES = SM80_SLICES(SIZE);
  using base = sm80_slices<T, SIZE, SLICES>;
  using base::lane, base::p, base::SLICE_BYTES;
  static constexpr int TILE_BYTES = SLICES * SLICE_BYTES;

  static DEVICE shared_address tile(const pipeline_step &step, int which) {
    return shared_base() + (2 * step.stage + which) * TILE_BYTES;
  }

  // Only the backward pass has these two.
  static DEVICE shared_address own_slice(int warp, int which) {
    return shared_base() + SM80_STREAMED_BYTES(SIZE) + (2 * warp + which) * SLICE_BYTES;
  }
  static DEVICE shared_address statistics(const pipeline_step &step) {
    return own_slice(block_threads() / WARP, 0) + step.stage * SM80_STATISTICS_BYTES / 2;
  }

  const attention_params &params;
  const int warp = uniform_warp_index(), own_count = block_threads() / 2;
  int own_first = p.lengths[SIDE];
  warp_tile own = {};

  DEVICE sm80_pipeline(const attention_params &given, int work_id) : base{given.problem}, params(given) {
    const attention_task task = find_task(&params, SIDE, own_count, work_id);
    if (task.number == params.tasks_per_plane) return;
    const int parts = p.layout.block / own_count;
    const line_work line = layout_work(&p.layout, SIDE, task.batch,
                                       task.head * (SIDE == BY_ROW ? 1 : p.group), task.number / parts);
    own_first = line.index * p.layout.block + task.number % parts * own_count;
    own = {task.batch, task.head, own_first + 16 * warp, line.blank};
  }

  DEVICE bool has_work() const { return own_first < p.lengths[SIDE]; }

  DEVICE void copy_step(const pipeline_step &next, int head) const {
    UNROLL for (int slice = 0; slice < SLICES; slice++) {
      const int first = next.firsts[slice];
      this->copy_pair(tile(next, 0) + slice * SLICE_BYTES, TILE_BYTES, 1 - SIDE, own.batch, head, first);
      if (SIDE == BY_ROW || thread_index() >= 8) continue;
      const bool is_real = first < p.lengths[BY_ROW];
      cp_async(statistics(next) + 128 * slice + 16 * lane,
               statistics_at(&params, own.batch, head, is_real ? first + 2 * lane : 0), is_real);
    }
    cp_async_commit();
  }

  // Calls `visit` on each step of the line that the own tokens have in a head of the layout.
  template <class Visit>
  DEVICE void for_each_step(int head, Visit visit) const {
    const entry_span line = visible_entries(&p, SIDE, own.batch, head, own_first, own_count);
    const int shift = lowest_bit(p.layout.block / 16), slices = line.count << shift;
    auto look_up = [&](int number) {
      pipeline_step found = {{}, number / SLICES % 2};
      UNROLL for (int slice = 0; slice < SLICES; slice++, number++) {
        const int index =
            number < slices ? load_global(&line.entries[number >> shift].index) : p.layout.lengths[1 - SIDE];
        found.firsts[slice] = 16 * (index << shift | (number & ((1 << shift) - 1)));
      }
      return found;
    };
    pipeline_step current = {};
    KEEP_ROLLED for (int number = 0; number < slices + SLICES; number += SLICES) {
      const pipeline_step next = look_up(number);
      cp_async_wait<0>();
      sync_block();
      if (number < slices) copy_step(next, SIDE == BY_ROW ? head / p.group : head);
      if (number > 0) visit(current);
      current = next;
    }
  }

  DEVICE void apply_mask(float (&scores)[8 * SLICES], const pipeline_step &now) const {
    UNROLL for (int slice = 0; slice < SLICES; slice++) {
      auto &values = *(float(*)[8])(scores + 8 * slice);
      SIDE == BY_ROW ? mask_keys(p, own, now.firsts[slice], values)
                     : mask_queries(p, own, now.firsts[slice], values);
    }
  }
};
