// What Hopper's block-sparse products share: how operands reach wgmma. format/problems.h defines i, j, k,
// `own` and `other`. A panel is the part of one operand that a stage holds.
#pragma once

#include "block/gpu/hopper/epilogue.cuh"
#include "cuda/parts/pipeline.cuh"

// One matrix of an operand, for TMA. A panel is some rows by DEPTH of k.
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
        tma_multicast_4d(to, map, batch, has_planes ? plane : 0, first, second, full, blocks);
      } else {
        tma_load_4d(to, map, batch, has_planes ? plane : 0, first, second, full);
      }
      to += MAX_BOX_ROW * DEPTH * 2;
    }
    while (rows > MAX_BOX_ROW && (row += MAX_BOX_ROW) < end)
      ;
  }
};

// The rows of `other` that one load brings, of the `wanted` from `first_j`. TMA is slow to fill rows with
// zeros, so the last load is short. Its stage keeps leftovers, which only reach dropped results.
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

// The `peers` blocks of a cluster share stages, so each waits for the others' barriers.
DEVICE void start_block(const pipeline &stages, int producers, int releases, int peers) {
  allow_next_kernel();
  stages.init_together(producers, releases);
  sync_block();
  if (peers > 1) sync_cluster_relaxed();
  wait_for_previous_kernel();
}

// A consumer tells every block of its cluster that it has finished with a stage, and moves on.
template <bool BY_ALL>
DEVICE void release_stage(pipeline &stages, int peers) {
  const int thread = thread_index() % WARPGROUP;
  if constexpr (BY_ALL) {
    stages.release_by_all(stages.stage, peers);
  } else if (thread < peers) {
    mbarrier_arrive_remote(in_block(stages.empty(stages.stage), thread));
  }
  stages.advance();
}

// A consumer's two slabs of `other` times `own`. Loads set the pace, so the stage is given back at once,
// while the other consumer keeps the tensor cores busy.
template <class T, bool RELEASED_BY_ALL, int COUNT, int DEPTH, bool OTHER_TRANSPOSED, bool OWN_TRANSPOSED>
DEVICE void multiply_stage(float (&acc)[2][COUNT], pipeline &stages, int peers,
                           const panel_operand<DEPTH, OTHER_TRANSPOSED> &other, int other_offset,
                           const panel_operand<DEPTH, OWN_TRANSPOSED> &own, int own_offset) {
  stages.wait_until_full();
  UNROLL for (int slab = 0; slab < 2; slab++) pin_registers(acc[slab]);
  wgmma_fence();
  UNROLL for (int k = 0; k < DEPTH; k += 16) {
    UNROLL for (int slab = 0; slab < 2; slab++) {
      wgmma<T, OTHER_TRANSPOSED, OWN_TRANSPOSED>(acc[slab], other.at(other_offset + slab * 64 * DEPTH * 2, k),
                                                 own.at(own_offset, k));
    }
  }
  wgmma_commit();
  wgmma_wait<0>();
  UNROLL for (int slab = 0; slab < 2; slab++) pin_registers(acc[slab]);
  release_stage<RELEASED_BY_ALL>(stages, peers);
}
