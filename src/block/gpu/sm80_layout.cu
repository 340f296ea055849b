// The steps of building a layout, one to a launch. A mask's rows are usually contiguous, so the lanes of a
// warp always read adjacent columns:
//
//     a row                 is one warp's, 32 columns at a time
//     a strip of 32 columns is one block's. Each warp takes a band of its rows, with a lane to a column
#include "block/format/layout_steps.h"
#include "cuda/ptx/all.cuh"

struct layout_builder {
  const layout_problem &p;
  const layout_view &layout = p.layout;
  const int lane = thread_index() % WARP, warp = uniform_warp_index();
  const int rows = layout.lengths[BY_ROW], columns = layout.lengths[BY_COLUMN];
  int batch = 0, head = 0;

  // Calls `visit` for those of each head's `count` items that fall to one of `workers`.
  template <class Visit>
  DEVICE void for_each(int count, unsigned worker, unsigned workers, Visit visit) {
    KEEP_ROLLED for (unsigned item = worker; item < unsigned(layout.batch * layout.heads) * count;
                     item += workers) {
      batch = item / count / layout.heads, head = item / count % layout.heads;
      visit(int(item % count));
    }
  }

  DEVICE layout_line &line_at(int side, int line) const {
    return layout.lines[side][layout_line_at(&layout, side, batch, head, line)];
  }

  // Bit i says whether a line keeps the block at `first` + i * `stride`.
  DEVICE uint32_t read_bits(int side, int line, int first, int stride) const {
    const int left =
        line < layout.lengths[side] ? (layout.lengths[1 - side] - first + stride - 1) / stride : 0;
    const int count = left < 32 ? left : 32;
    uint32_t bits = 0;
    if (!p.mask.rank) {
      for (int at = 0; at < count; at++)
        bits |= uint32_t(mask_keeps(&p, side, batch, head, line, first + at * stride)) << at;
      return bits;
    }
    constexpr int AT_ONCE = 16;  // loads in flight
    const int64_t step = stride * p.mask.strides[3 - side];
    const uint8_t *from =
        (const uint8_t *)p.mask.data +
        offset_in(&p.mask, batch, head, side == BY_ROW ? line : first, side == BY_ROW ? first : line);
    KEEP_ROLLED for (int done = 0; done < count; done += AT_ONCE) {
      uint8_t kept[AT_ONCE];
      UNROLL for (int at = 0; at < AT_ONCE; at++) {
        kept[at] = load_global(from);
        if (done + at + 1 < count) from += step;
      }
      UNROLL for (int at = 0; at < AT_ONCE; at++) bits |= uint32_t(kept[at] != 0) << (done + at);
    }
    return count > 0 ? bits & ~0U >> (32 - count) : 0;
  }

  DEVICE int kept_before_lane(uint32_t lanes) const { return popcount(lanes & ~(~0U << lane)); }

  DEVICE void count_row(int row) const {
    int count = 0;
    for (int first = lane; first < columns; first += 32 * WARP)
      count += popcount(read_bits(BY_ROW, row, first, WARP));
    UNROLL for (int distance = 1; distance < WARP; distance *= 2) count += shuffle(count, lane ^ distance);
    if (lane == 0) line_at(BY_ROW, row).count = count;
  }

  // `item` counts a head's rows, and then its columns.
  DEVICE void rank_line(int item) const {
    const int side = item < rows ? BY_ROW : BY_COLUMN, line = item - side * rows;
    line_standing standing = compare_lines(&layout, side, batch, head, line, lane, WARP);
    UNROLL for (int distance = 1; distance < WARP; distance *= 2) {
      standing.rank += shuffle(standing.rank, lane ^ distance);
      standing.before += shuffle(standing.before, lane ^ distance);
    }
    if (lane == 0) queue_line(&layout, side, batch, head, line, standing);
  }

  DEVICE void list_row(int rank) const {
    const layout_line line = lane == 0 ? place_line(&layout, BY_ROW, batch, head, rank) : layout_line{};
    const int row = shuffle(line.index, 0), end = shuffle(line.first + line.count, 0);
    layout_entry *entries = layout_entries(&layout, BY_ROW, batch);
    for (int first = 0, next = shuffle(line.first, 0); next < end && first < columns; first += 32 * WARP) {
      const uint32_t bits = read_bits(BY_ROW, row, first + lane, WARP);
      for (uint32_t runs = warp_or(bits); runs; runs &= runs - 1) {
        const int run = lowest_bit(runs);
        const uint32_t lanes = warp_ballot(bits >> run & 1);
        const int slot = next + kept_before_lane(lanes);
        if (lanes >> lane & 1 && slot < end) store_global(entries + slot, {first + run * WARP + lane, slot});
        next += popcount(lanes);
      }
    }
  }

  DEVICE int band_start(int of_warp) const { return (rows + 31) / 32 * of_warp / LAYOUT_WARPS * 32; }

  // Of the blocks in this lane's column, counts those in the first `bands` bands.
  DEVICE int count_bands(int column, int bands) const {
    int count = 0;
    for (int first = band_start(warp); first < band_start(warp + 1); first += 32)
      count += popcount(read_bits(BY_COLUMN, column, first, 1));
    sync_block();
    store_shared(shared_base() + 4 * thread_index(), count);
    sync_block();
    count = 0;
    for (int band = 0; band < bands; band++)
      count += load_shared<int>(shared_base() + 4 * (band * WARP + lane));
    return count;
  }

  DEVICE void count_strip(int strip) const {
    const int column = strip * WARP + lane, count = count_bands(column, warp == 0 ? LAYOUT_WARPS : 0);
    if (warp == 0 && column < columns) line_at(BY_COLUMN, column).count = count;
  }

  // A row's slots in the strip are adjacent, so one search serves all 32 columns.
  DEVICE void list_strip(int strip) const {
    const int column = strip * WARP + lane;
    const layout_line line = column < columns ? line_at(BY_COLUMN, column) : layout_line{};
    layout_entry *entries = layout_entries(&layout, BY_COLUMN, batch) + line.first;
    int next = count_bands(column, warp);
    for (int first = band_start(warp); first < band_start(warp + 1); first += 32) {
      const uint32_t bits = read_bits(BY_COLUMN, column, first, 1), kept_rows = warp_or(bits);
      const int first_slot =
          kept_rows >> lane & 1 ? find_slot(&layout, batch, head, first + lane, strip * WARP) : 0;
      for (uint32_t left = kept_rows; left; left &= left - 1) {
        const int row = lowest_bit(left);
        const int slot = shuffle(first_slot, row) + kept_before_lane(warp_ballot(bits >> row & 1));
        if (bits >> row & 1 && next < line.count) store_global(entries + next++, {first + row, slot});
      }
    }
  }

  DEVICE void run() {
    const int strips = (columns + WARP - 1) / WARP;
    // The columns start from the last block, and the rows from the first.
    const unsigned block = grid_blocks() - 1 - block_index(), blocks = grid_blocks();
    const unsigned thread = block * block_threads() + thread_index(), threads = blocks * block_threads();
    const unsigned my_warp = block_index() * LAYOUT_WARPS + warp, warps = blocks * LAYOUT_WARPS;
    if (p.step == COUNT_BLOCKS) {
      for_each(strips, block, blocks, [&](int strip) { count_strip(strip); });
      for_each(rows, my_warp, warps, [&](int row) { count_row(row); });
    } else if (p.step == RANK_LINES) {
      for_each(rows + columns, my_warp, warps, [&](int item) { rank_line(item); });
    } else if (p.step == LIST_ROWS) {
      for_each(columns, thread, threads,
               [&](int rank) { place_line(&layout, BY_COLUMN, batch, head, rank); });
      for_each(rows, my_warp, warps, [&](int rank) { list_row(rank); });
    } else {
      for_each(strips, block, blocks, [&](int strip) { list_strip(strip); });
    }
  }
};

KERNEL(sm80_block_layout, layout_problem, (LAYOUT_WARPS * WARP), 2) { layout_builder{params}.run(); }
