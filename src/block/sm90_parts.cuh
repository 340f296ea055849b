// What Hopper's two product kernels share: how operands reach wgmma, and how results leave.
#pragma once

#include "block/tile.cuh"
#include "cuda/device/ptx/stack.cuh"
#include "cuda/device/ptx/wgmma_oriented.cuh"
#include "cuda/device/ring.cuh"

// One matrix of an operand, for the copy engine. A panel is some rows by DEPTH of k.
template <int DEPTH>
struct panel_source {
  const tensor_map *map;
  int batch;
  bool has_planes, is_transposed;

  DEVICE panel_source(const tensor_map &of, const thin_tensor &operand, run_direction runs, int batch_entry)
      : map(&of),
        batch(operand.strides[0] ? batch_entry : 0),
        has_planes(operand.strides[1] != 0),
        is_transposed(runs == ALONG_FIRST) {}

  // A transposed panel arrives in boxes of up to MAX_BOX_ROW rows. `blocks` is a multicast's, or zero.
  DEVICE void load(shared_address to, int plane, int row, int k, int rows, shared_address full,
                   uint16_t blocks = 0) const {
    const int end = is_transposed ? row + rows : row + 1;
    KEEP_ROLLED do {
      const int first = is_transposed ? k : row, second = is_transposed ? row : k;
      if (blocks) {
        stack_multicast(to, map, batch, has_planes ? plane : 0, first, second, full, blocks);
      } else {
        stack_load(to, map, batch, has_planes ? plane : 0, first, second, full);
      }
      to += MAX_BOX_ROW * DEPTH * 2;
    }
    while ((row += MAX_BOX_ROW) < end)
      ;
  }
};

// The rows of `other` that one load brings, of the `wanted` from `first_j`. The copy engine is slow to fill
// rows with zeros, so the last load is short. Its stage keeps leftovers, which only reach dropped results.
template <int DEPTH>
struct other_panel : panel_source<DEPTH> {
  int rows;

  DEVICE other_panel(const sm90_product_params &params, int batch, int first_j, int wanted)
      : panel_source<DEPTH>(params.other_map, params.common.product.other, params.common.other_runs, batch) {
    rows = int(larger(0, smaller(wanted, params.common.product.other.shape[2] - first_j)));
    if (this->is_transposed) {
      rows = int(round_up(rows, MAX_BOX_ROW));
    } else if (rows < wanted) {
      this->map = &params.other_tail_map;
    }
  }

  DEVICE int bytes() const { return rows * DEPTH * 2; }
};

// What panel_source left in shared memory, as a wgmma operand.
template <int DEPTH, bool TRANSPOSED>
struct panel_operand {
  const int row_bytes;
  const uint64_t descriptor;

  DEVICE panel_operand(shared_address start, int rows)
      : row_bytes(2 * (TRANSPOSED ? int(smaller(rows, MAX_BOX_ROW)) : DEPTH)),
        descriptor(core_matrix_descriptor(start, TRANSPOSED ? DEPTH * row_bytes : 16, 8 * row_bytes) |
                   uint64_t(row_bytes == 128  ? 1
                            : row_bytes == 64 ? 2
                                              : 3)
                       << 62) {}

  // Of the panel that lies `offset` bytes on.
  DEVICE uint64_t at(int offset, int k) const {
    const uint32_t low = uint32_t(descriptor) + uint32_t(offset + k * (TRANSPOSED ? row_bytes : 2)) / 16;
    return descriptor >> 32 << 32 | low;
  }
};

// Calls multiply(other is transposed, own is transposed) with types that hold the two as constants.
template <class Multiply>
DEVICE void with_directions(const product_params &params, Multiply multiply) {
  const std::true_type yes;
  const std::false_type no;
  if (params.other_runs == ALONG_FIRST) {
    params.own_runs == ALONG_FIRST ? multiply(yes, yes) : multiply(yes, no);
  } else {
    params.own_runs == ALONG_FIRST ? multiply(no, yes) : multiply(no, no);
  }
}

// Calls visit(task) for each that this block's cluster has. They come longest first, so every other round is
// dealt backwards.
template <class Visit>
DEVICE void for_each_task(const sm90_product_params &params, Visit visit) {
  const int clusters = grid_blocks() / params.peers, own = block_index() / params.peers;
  KEEP_ROLLED for (int first = 0, odd = 0; first < params.common.tasks; first += clusters, odd ^= 1) {
    const int task = first + (odd ? clusters - 1 - own : own);
    if (task < params.common.tasks) visit(product_task(params.common, task));
  }
}

// A consumer tells every block of its cluster that it has finished with a stage.
DEVICE void release_stage(const ring &stages, int stage, int peers) {
  const int thread = thread_index() % WARPGROUP;
  if (thread < peers) barrier_arrive_remote(in_block(stages.empty(stage), thread));
}

// A consumer's results pass through shared memory, 64 of j by up to 64 of i at a time, so that they leave in
// whole lines. The box's rows run the way that the output does.
template <class T, int BLOCK>
struct outbox {
  static constexpr int HEIGHT = BLOCK < 64 ? BLOCK : 64;
  const product_params &params;
  const shared_address box;
  const int barrier;
  const block_product &p = params.product;
  const bool along_i = params.out_runs != ALONG_SECOND && p.out.strides[2] == 1;

  DEVICE void fill(const float *sums) const {
    const int lane = thread_index() % WARP, warp = thread_index() % WARPGROUP / WARP;
    UNROLL for (int i = 0; i < HEIGHT; i += 16) {
      uint32_t pairs[4];  // j's half changes first, and then i's
      UNROLL for (int at = 0; at < 4; at++) {
        pairs[at] = round_pair<T>(sums[i / 2 + 2 * at], sums[i / 2 + 2 * at + 1]);
      }
      if (along_i) {
        store_matrices(box + swizzled(16 * warp + lane % 16, i / 8 + lane / 16), pairs);
      } else {
        store_matrices_transposed(box + swizzled(i + lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2),
                                  pairs);
      }
    }
  }

  // A thread keeps one column of pieces. The box's corner is (tile_i, tile_j) of the tile.
  DEVICE void drain(const product_tile &tile, int tile_i, int tile_j) const {
    const unsigned thread = thread_index() % WARPGROUP;
    const int piece = along_i ? thread % (HEIGHT / 8) : thread % 8;
    const int first_row = along_i ? thread / (HEIGHT / 8) : thread / 8, pitch = along_i ? 1024 / HEIGHT : 16;
    KEEP_ROLLED for (int row = first_row; row < (along_i ? 64 : HEIGHT); row += pitch) {
      int i = tile_i + (along_i ? 8 * piece : row), j = tile_j + (along_i ? row : 8 * piece);
      int plane = tile.head;
      if (p.is_sampled) {
        if (j / BLOCK >= tile.line.count) return;
        plane = tile.first_slot + j / BLOCK, j %= BLOCK;
      } else {
        i += tile.line.index * BLOCK, j += tile.first_j;
      }
      const int i_left = int(p.out.shape[2]) - i, j_left = int(p.out.shape[3]) - j;
      if (i_left <= 0 || j_left <= 0) return;
      uint16_t *to = address_in<T>(p.out, tile.batch, plane, i, j);
      const shared_address from = box + swizzled(row, piece);
      const int left = along_i ? i_left : j_left;
      if (params.out_runs != SCATTERED && left >= 8) {
        store_global(reinterpret_cast<packet<uint32_t, 4> *>(to), load_shared<packet<uint32_t, 4>>(from));
        continue;
      }
      KEEP_ROLLED for (int at = 0; at < 8 && at < left; at++) {
        store_global(to + at * p.out.strides[along_i ? 2 : 3], load_shared<uint16_t>(from + 2 * at));
      }
    }
  }

  // `first_j` is where the consumer's share starts in the tile.
  DEVICE void store(const product_tile &tile, int first_j, float (&sums)[2][BLOCK / 2]) const {
    activate(reinterpret_cast<float(&)[BLOCK]>(sums), p.activation);
    UNROLL for (int turn = 0; turn < 2 * BLOCK / HEIGHT; turn++) {
      sync_threads(barrier, WARPGROUP);
      fill(sums[turn % 2] + turn / 2 * HEIGHT / 2);
      sync_threads(barrier, WARPGROUP);
      drain(tile, turn / 2 * HEIGHT, first_j + turn % 2 * 64);
    }
  }
};
