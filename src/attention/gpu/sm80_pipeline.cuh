// The cp.async pipeline of the mma attention kernels. Blocks are small, so that an SM runs many.
//
// Warps: up to four, all alike. Each owns 16 tokens, all in one line of the layout. Together they copy the
// next step of the other side's tokens while each multiplies the present one:
//
//                 one step: SLICES slices of 16 streamed tokens
//     warp 0    | 16 x 16 | 16 x 16 |
//     warp 1    | 16 x 16 | 16 x 16 |     scores, in registers
//
// Shared memory, where a slice is [SIZE / 64][16][128 bytes], swizzled:
//   streamed slices   [2 stages][2 operands][SLICES]
//   own slices        [warps][2 operands], only in the backward pass
//   statistics        [2 stages][32] {lse, delta}, likewise
#pragma once

#include "attention/gpu/warp_tile.cuh"

struct pipeline_step {
  int firsts[2];  // each slice's first token; one that the line lacks starts past the end
  int stage;
};

template <class T, int SIDE, int SIZE>
struct sm80_pipeline {
  // A tile is a step's slices of one operand.
  static constexpr int SLICES = SM80_SLICES(SIZE), PANEL_BYTES = 16 * 128,
                       SLICE_BYTES = SIZE / 64 * PANEL_BYTES;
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

  // A row's piece 2k + half, where a piece is 8 columns.
  static DEVICE shared_address piece_of(shared_address slice, int row, int k, int half) {
    return ((slice + swizzled(row, half)) ^ k % 4 * 32) + k / 4 * PANEL_BYTES;
  }

  const attention_params &params;
  const attention_problem &p = params.problem;
  const int lane = warp_tile::lane(), warp = uniform_warp_index(), own_count = block_threads() / 2;
  int own_first = p.lengths[SIDE];
  warp_tile own = {};

  DEVICE sm80_pipeline(const attention_params &given, int work_id) : params(given) {
    const attention_task task = find_task(&params, SIDE, own_count, work_id);
    if (task.number == params.tasks_per_plane) return;
    const int parts = p.layout.block / own_count;
    const line_work line = layout_work(&p.layout, SIDE, task.batch,
                                       task.head * (SIDE == BY_ROW ? 1 : p.group), task.number / parts);
    own_first = line.index * p.layout.block + task.number % parts * own_count;
    own = {task.batch, task.head, own_first + 16 * warp, line.blank};
  }

  DEVICE bool has_work() const { return own_first < p.lengths[SIDE]; }

  // A slice of both operands of a side, with zeros past their edges.
  DEVICE void copy_pair(shared_address to, int apart, int side, int head, int first) const {
    constexpr int PIECES = SIZE / 8;
    const thin_tensor &a = *attention_operand(&p, side, 0), &b = *attention_operand(&p, side, 1);
    const int column = thread_index() % PIECES * 8, stride = block_threads() / PIECES;
    const int real = column < p.size ? p.lengths[side] - first : 0;
    int row = thread_index() / PIECES;
    const uint16_t *from_a =
        (const uint16_t *)a.data + token_offset(&a, own.batch, head, first + row) + column;
    const uint16_t *from_b =
        (const uint16_t *)b.data + token_offset(&b, own.batch, head, first + row) + column;
    to += column / 64 * PANEL_BYTES;
    KEEP_ROLLED for (; row < 16;
                     row += stride, from_a += stride * a.strides[2], from_b += stride * b.strides[2]) {
      const shared_address piece = to + row * 128 + ((column / 8 ^ row) & 7) * 16;
      cp_async(piece, from_a, row < real);
      cp_async(piece + apart, from_b, row < real);
    }
  }

  DEVICE void copy_step(const pipeline_step &next, int head) const {
    UNROLL for (int slice = 0; slice < SLICES; slice++) {
      const int first = next.firsts[slice];
      copy_pair(tile(next, 0) + slice * SLICE_BYTES, TILE_BYTES, 1 - SIDE, head, first);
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

  using slice_values = float[8];

  static DEVICE void multiply_twice(float *acc, const uint32_t (&a)[4], const uint32_t (&b)[4]) {
    mma<T>(*(float(*)[4])acc, a, {b[0], b[1]});
    mma<T>(*(float(*)[4])(acc + 4), a, {b[2], b[3]});
  }

  // scores += a * transpose(columns 16k to 16k + 15 of a streamed tile)
  DEVICE void score(float (&scores)[8 * SLICES], const uint32_t (&a)[4], shared_address tile, int k) const {
    UNROLL for (int slice = 0; slice < SLICES; slice++) {
      uint32_t b[4];
      ldmatrix(b, piece_of(tile, lane / 16 * 8 + lane % 8, k, lane / 8 % 2) + slice * SLICE_BYTES);
      multiply_twice(scores + 8 * slice, a, b);
    }
  }

  // acc += probs * the first columns of a streamed tile
  template <int COUNT>
  DEVICE void multiply_values(float (&acc)[COUNT], const float (&probs)[8 * SLICES],
                              shared_address tile) const {
    uint32_t rounded[SLICES][4];
    round_tile<T>(rounded, probs);
    UNROLL for (int slice = 0; slice < SLICES; slice++) {
      UNROLL for (int n = 0; n < COUNT / 8; n++) {
        uint32_t b[4];
        ldmatrix_trans(b, piece_of(tile, lane % 16, n, lane / 16) + slice * SLICE_BYTES);
        multiply_twice(acc + 8 * n, rounded[slice], b);
      }
    }
  }

  DEVICE void apply_mask(float (&scores)[8 * SLICES], const pipeline_step &now) const {
    UNROLL for (int slice = 0; slice < SLICES; slice++) {
      slice_values &values = *(slice_values *)(scores + 8 * slice);
      SIDE == BY_ROW ? mask_keys(p, own, now.firsts[slice], values)
                     : mask_queries(p, own, now.firsts[slice], values);
    }
  }
};
