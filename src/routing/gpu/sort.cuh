// Sorting tokens by expert, and copying them, in one launch. Each block takes an equal share of the choices,
// however uneven the routing is. Ids are so much smaller than tokens that every block can count them all by
// itself, so none waits for another:
//
//   a choice's place = all choices of earlier bins + its bin's choices before this block's + those within
//
// Warps: all alike. In each round, each copies the token of one choice.
//
// Shared memory has two counts for each bin: of all its choices, and of those before this block's. The second
// then becomes the bin's next place.
#pragma once

#include "cuda/parts/warp_scan.cuh"
#include "routing/gpu/params.h"

struct sort_kernel {
  static constexpr int HELD = 8;  // loads in flight for each thread
  static_assert(SORT_THREADS == WARP * WARP, "a warp sees all of a round's choices");

  const sort_problem &p;
  const int lane = thread_index() % WARP, warp = thread_index() / WARP, bins = p.experts + 1;
  const int share = (p.choices + grid_blocks() - 1) / grid_blocks();
  const int begin = block_index() * share, end = int(smaller(begin + share, p.choices));

  static DEVICE shared_address count_of(int bin) { return shared_base() + 8 * bin; }
  static DEVICE shared_address next_of(int bin) { return count_of(bin) + 4; }

  DEVICE int64_t id_of(int choice) const {
    const int64_t at = choice_offset(&p, &p.ids, choice);
    if (p.ids.dtype == THIN_I32) return load_global((const int32_t *)p.ids.data + at);
    return load_global((const int64_t *)p.ids.data + at);
  }

  // This touches no global memory, so it may overlap the previous kernel.
  DEVICE void start() const {
    for (int bin = thread_index(); bin < bins; bin += SORT_THREADS)
      store_shared(count_of(bin), packet<int, 2>{});
    sync_block();
  }

  DEVICE void count_choices() const {
    KEEP_ROLLED for (int first = thread_index(); first < p.choices; first += HELD * SORT_THREADS) {
      int64_t ids[HELD];
      UNROLL for (int at = 0; at < HELD; at++) ids[at] =
          id_of(int(smaller(first + at * SORT_THREADS, p.choices - 1)));
      UNROLL for (int at = 0; at < HELD; at++) {
        const int choice = first + at * SORT_THREADS, bin = bin_of_id(&p, ids[at]);
        if (choice < p.choices) atomic_increment_shared(count_of(bin));
        if (choice < begin) atomic_increment_shared(next_of(bin));
      }
    }
  }

  // One warp does this, each lane for some adjacent bins.
  DEVICE void find_first_places() const {
    const int each = (bins + WARP - 1) / WARP, first = lane * each, last = int(smaller(first + each, bins));
    int count = 0;
    for (int bin = first; bin < last; bin++) count += load_shared<int>(count_of(bin));
    int place = sum_over_warp(0, count).before;
    for (int bin = first; bin < last; bin++) {
      const auto counts = load_shared<packet<int, 2>>(count_of(bin));
      store_shared(next_of(bin), place + counts.at[1]);
      place += counts.at[0];
      if (block_index() == 0 && bin < p.experts)
        store_global((int32_t *)p.to.offsets.data + bin * p.to.offsets.strides[0], place);
    }
  }

  // A unit is a piece, or an element.
  template <class Unit>
  DEVICE void copy_units(int token, int place) const {
    const int units = int(p.x.shape[1] * p.element_bytes / sizeof(Unit));
    const Unit *from = (const Unit *)((const char *)p.x.data + token * p.x.strides[0] * p.element_bytes);
    Unit *to = (Unit *)((char *)p.to.rows.data + place * p.to.rows.strides[0] * p.element_bytes);
    constexpr int BATCH = sizeof(Unit) == 16 ? HELD : 1;
    const int64_t from_step = BATCH > 1 ? 1 : p.x.strides[1], to_step = BATCH > 1 ? 1 : p.to.rows.strides[1];
    KEEP_ROLLED for (int first = lane; first < units; first += BATCH * WARP) {
      Unit held[BATCH] = {};
      UNROLL for (int at = 0; at < BATCH; at++) {
        if (first + at * WARP < units) held[at] = load_global(from + (first + at * WARP) * from_step);
      }
      UNROLL for (int at = 0; at < BATCH; at++) {
        if (first + at * WARP < units) store_global(to + (first + at * WARP) * to_step, held[at]);
      }
    }
  }

  DEVICE void copy_token(int token, int place) const {
    if (p.x_scale.data && lane == 0) {
      store_global((float *)p.to.scale.data + place * p.to.scale.strides[0],
                   load_global((const float *)p.x_scale.data + token * p.x_scale.strides[0]));
    }
    if (p.x.shape[1] == 0) return;
    if (p.is_aligned) return copy_units<packet<uint32_t, 4>>(token, place);
    if (p.element_bytes == 1) return copy_units<uint8_t>(token, place);
    p.element_bytes == 2 ? copy_units<uint16_t>(token, place) : copy_units<uint32_t>(token, place);
  }

  DEVICE void run() const {
    count_choices();
    sync_block();
    if (warp == 0) find_first_places();
    KEEP_ROLLED for (int first = begin; first < end; first += WARP) {
      const int seen = first + lane < end ? bin_of_id(&p, id_of(first + lane)) : -1,
                bin = shuffle(seen, warp);
      const int earlier = popcount(warp_ballot(seen == bin && lane < warp));
      sync_block();
      const int place = bin < 0 ? 0 : load_shared<int>(next_of(bin)) + earlier;
      sync_block();
      if (bin < 0) continue;
      if (lane == 0) {
        atomic_increment_shared(next_of(bin));
        store_global((int32_t *)p.to.places.data + choice_offset(&p, &p.to.places, first + warp),
                     bin < p.experts ? place : -1);
      }
      copy_token((first + warp) / p.k, place);
    }
  }
};
