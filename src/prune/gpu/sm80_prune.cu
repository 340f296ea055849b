// Pruning on a GPU: the search for unstructured cutoffs, masks, and SparseGPT's sweep.
#include "cuda/ptx/all.cuh"
#include "prune/format/steps.h"

// A block counts one chunk, and a thread looks after one digit's counter.
KERNEL(sm80_count_digits, ranking, DIGITS, 1) {
  const int64_t segment = block_index() / params.chunks, chunk = block_index() % params.chunks;
  const cutoff found = cutoff_so_far(&params, segment);
  if (found.left == 0) return;
  const shared_address own = shared_base() + 4 * thread_index();
  store_shared(own, 0U);
  sync_block();
  const int64_t stop = chunk_start(&params, chunk + 1);
  for (int64_t index = chunk_start(&params, chunk) + thread_index(); index < stop; index += DIGITS) {
    const uint64_t digit = digit_at(&params, found, segment, index);
    if (digit < DIGITS) atomic_increment_shared(shared_base() + 4 * uint32_t(digit));
  }
  sync_block();
  store_global(params.counts + int64_t(block_index()) * DIGITS + thread_index(), load_shared<uint32_t>(own));
}

KERNEL(sm80_narrow_cutoffs, ranking, DIGITS, 1) {
  const cutoff found = cutoff_so_far(&params, block_index());
  if (found.left > 0) total_digit(&params, block_index(), thread_index());
  sync_block();
  if (thread_index() == 0) params.cutoffs[block_index()] = narrowed(&params, found, block_index());
}

KERNEL(sm80_mask, mask_problem, 256, 1) {
  const int64_t pieces = pieces_in_row(&params.ranks), stride = int64_t(grid_blocks()) * block_threads();
  for (int64_t at = int64_t(block_index()) * block_threads() + thread_index();
       at < params.pruned.shape[0] * pieces; at += stride) {
    mask_piece(&params, at / pieces, at % pieces);
  }
}

// A warp holds a row in registers: lane l has the columns l, l + 32, l + 64 and l + 96, one in each part.
constexpr int PARTS = THIN_MAX_SWEEP_COLUMNS / WARP;

// Every lane ranks its own columns against the group's, which is right for those that belong to it.
DEVICE void choose_group(const ranking &ranks, const float (&values)[PARTS], bool (&is_kept)[PARTS],
                         int first, int lane) {
  const int columns = int(ranks.weight.shape[1]), stop = int(smaller(first + ranks.group, columns));
  uint64_t keys[PARTS];
  int above[PARTS] = {};
  UNROLL for (int part = 0; part < PARTS; part++) {
    const int own = part * WARP + lane;
    keys[part] = own >= first && own < stop ? key_of(&ranks, values[part], own, own) : 0;
  }
  UNROLL for (int holder = 0; holder < PARTS; holder++) {
    const int end = int(smaller(stop - holder * WARP, WARP));
    KEEP_ROLLED for (int from = int(larger(first - holder * WARP, 0)); from < end; from++) {
      const uint32_t score = shuffle(uint32_t(keys[holder] >> 32), from);
      const uint64_t other = uint64_t(score) << 32 | uint32_t(~(holder * WARP + from));
      UNROLL for (int part = 0; part < PARTS; part++) above[part] += other > keys[part];
    }
  }
  UNROLL for (int part = 0; part < PARTS; part++) is_kept[part] = above[part] < ranks.kept;
}

KERNEL(sm80_sweep, sweep_problem, SWEEP_THREADS, 1) {
  const ranking &ranks = params.ranks;
  const int lane = thread_index() % WARP, columns = int(ranks.weight.shape[1]);
  const int64_t row = int64_t(block_index()) * SWEEP_ROWS + thread_index() / WARP;
  if (row >= ranks.weight.shape[0]) return;

  float values[PARTS], errors[PARTS] = {};
  bool is_kept[PARTS];
  UNROLL for (int part = 0; part < PARTS; part++) {
    const int own = part * WARP + lane;
    values[part] = own < columns ? load_global(float_in(&ranks.weight, row, own)) : 0;
    is_kept[part] = !ranks.group && own < columns && passes_cutoff(&ranks, row, own);
  }

  int next_group = ranks.group ? 0 : columns;
  UNROLL for (int holder = 0; holder < PARTS; holder++) {
    KEEP_ROLLED for (int from = 0; from < WARP && holder * WARP + from < columns; from++) {
      const int column = holder * WARP + from;
      if (column == next_group) {
        choose_group(ranks, values, is_kept, column, lane);
        next_group += ranks.group;
      }
      if (lane == from) {
        const float value = settled(&params, row, values[holder], is_kept[holder]);
        errors[holder] = (values[holder] - value) / load_global(float_in(&params.factor, column, column));
        values[holder] = value;
      }
      const float error = shuffle(errors[holder], from);
      UNROLL for (int part = holder; part < PARTS; part++) {
        const int own = part * WARP + lane;
        if (own > column && own < columns && error != 0)
          values[part] -= error * load_global(float_in(&params.factor, column, own));
      }
    }
  }

  UNROLL for (int part = 0; part < PARTS; part++) {
    const int own = part * WARP + lane;
    if (own >= columns) continue;
    store_global(float_in(&ranks.weight, row, own), values[part]);
    store_global(float_in(&params.errors, row, own), errors[part]);
  }
}
