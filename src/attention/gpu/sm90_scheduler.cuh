// The warp that turns a layout into rounds of orders.
//
// With blocks of 64, L2 cannot feed each consumer by itself, so a tile that several want should be fetched
// once. Going through the lines in rising order would do that, but would often leave a consumer idle. A sum
// can take any order, so each round instead gives one tile to every consumer that has any left:
//
//     streamed tile   0   1   2   3   4   5   6
//     consumer 0      a           b       c          a letter is a kept block, and names its round
//     consumer 1      a   b           c
//     consumer 2              a   b   c       d
//
// The order depends on the layout alone, so the results' bits repeat.
#pragma once

#include "attention/gpu/sm90_plan.cuh"

// Packs a list of ways to put the consumers in teams that share a tile. Digit c of a way is the first member
// of consumer c's team, its captain. The result has two bits for each digit but a way's first, which is 0.
constexpr uint64_t pack_teams(const char *digits) {
  uint64_t packed = 0;
  for (int at = 1, bit = 0; digits[at]; at++) {
    if (digits[at] == ' ' || digits[at - 1] == ' ') continue;
    packed |= uint64_t(digits[at] - '0') << bit;
    bit += 2;
  }
  return packed;
}

// Lane c speaks for consumer c. A window of each line is kept as bits, with 32 tiles to a lane. The consumers
// leave this warp few turns to issue, so a round must take few instructions.
template <class Plan>
struct sm90_scheduler {
  static constexpr int SIDE = Plan::SIDE, TILE = Plan::TILE, CONSUMERS = Plan::CONSUMERS;
  static constexpr int WINDOW = 32 * WARP, NONE = INT_MAX;
  static constexpr int WAYS = CONSUMERS == 2 ? 2 : CONSUMERS == 3 ? 5 : 9;
  static constexpr uint64_t TEAMS =
      pack_teams(CONSUMERS == 2   ? "00 01"
                 : CONSUMERS == 3 ? "000 002 010 011 012"
                                  : "0000 0003 0020 0100 0111 0022 0101 0110 0123");

  const sm90_attention_params &params;
  const attention_problem &p = params.common.problem;
  const int lane = warp_tile::lane();
  unsigned rounds = 0, loads = 0;  // so far

  static DEVICE int captain_of(int way, int consumer) {
    return consumer ? TEAMS >> 2 * ((CONSUMERS - 1) * way + consumer - 1) & 3 : 0;
  }

  DEVICE void post(const order_record &record) {
    const int slot = rounds % Plan::ROUNDS;
    mbarrier_wait(Plan::rounds().empty(slot), ~rounds++ / Plan::ROUNDS % 2);
    if (lane >= CONSUMERS) return;
    store_shared(Plan::record(slot, lane), record);
    mbarrier_arrive(Plan::rounds().full(slot));
  }

  // Moves each line past its entries in a window, and sets their bits. Gives the next window.
  DEVICE int read_window(const layout_entry *entries, int &first, int end, int window) const {
    const int halves = p.layout.block > TILE;  // whether a block is two tiles long
    UNROLL for (int consumer = 0; consumer < CONSUMERS; consumer++)
        store_shared(Plan::window_word(consumer, lane), 0U);
    sync_warp();
    int next = NONE;
    KEEP_ROLLED for (bool has_more = true; has_more;) {
      int tiles[CONSUMERS];
      UNROLL for (int consumer = 0; consumer < CONSUMERS; consumer++) {
        const int at = shuffle(first, consumer) + lane;
        tiles[consumer] = at < shuffle(end, consumer) ? load_global(&entries[at].index) << halves : NONE;
      }
      has_more = false;
      UNROLL for (int consumer = 0; consumer < CONSUMERS; consumer++) {
        const int place = tiles[consumer] - window, count = popcount(warp_ballot(place < WINDOW));
        if (place < WINDOW) {
          atomic_or_shared(Plan::window_word(consumer, place / 32), (1U + 2 * halves) << place % 32);
        } else if (tiles[consumer] < next) {
          next = tiles[consumer];
        }
        if (lane == consumer) first += count;
        has_more |= count == WARP;
      }
    }
    sync_warp();
    return warp_min(next);
  }

  static DEVICE uint32_t bits_below(int count) {
    return count <= 0 ? 0 : count >= 32 ? ~0U : ~(~0U << count);
  }

  // Which of the 32 tiles from `first` on can meet the own tokens from `own` on.
  DEVICE uint32_t visible_tiles(int own, int first) const {
    const int last = SIDE == BY_ROW ? last_key_seen(&p, own + SM90_OWN_TOKENS - 1) : p.lengths[BY_ROW] - 1;
    const uint32_t hidden = SIDE == BY_ROW ? 0 : bits_below((own - p.diagonal) / TILE - first);
    return bits_below((last + TILE) / TILE - first) & ~hidden;
  }

  // Posts rounds while every team has a tile that just its members want. The last way takes all that is left.
  DEVICE void schedule_teams(uint32_t (&wanted)[CONSUMERS], int way, int window, int batch, int head) {
    const bool is_last = way == WAYS - 1;
    uint32_t due[CONSUMERS];
    UNROLL for (int consumer = 0; consumer < CONSUMERS; consumer++) {
      due[consumer] = wanted[consumer];
      UNROLL for (int other = 0; other < CONSUMERS; other++) {
        const bool is_mate = captain_of(way, other) == captain_of(way, consumer);
        if (!is_last) due[consumer] &= is_mate ? wanted[other] : ~wanted[other];
      }
    }
    UNROLL for (int consumer = 0; consumer < CONSUMERS; consumer++) wanted[consumer] ^= due[consumer];
    const int captain = captain_of(way, lane % CONSUMERS);
    const uint32_t captains = warp_ballot(lane == captain);
    KEEP_ROLLED while (true) {
      int mine = NONE;
      uint32_t rest[CONSUMERS];
      UNROLL for (int consumer = 0; consumer < CONSUMERS; consumer++) {
        const uint32_t bits = due[consumer];
        const int bid = bits ? 32 * lane + lowest_bit(bits) : NONE, first = warp_min(bid);
        rest[consumer] = bid == first ? bits & (bits - 1) : bits;
        if (lane == consumer) mine = first;
      }
      const uint32_t busy = warp_ballot(mine != NONE);
      if (is_last ? !busy : busy != (1 << CONSUMERS) - 1) break;
      UNROLL for (int consumer = 0; consumer < CONSUMERS; consumer++) due[consumer] = rest[consumer];
      const unsigned load = loads + popcount(busy & captains & ((1 << captain) - 1));
      post({mine == NONE ? order{order::REST} : order::step(window + mine, load % Plan::STAGES, load), batch,
            head, 0});
      loads += popcount(busy & captains);
    }
    UNROLL for (int consumer = 0; consumer < CONSUMERS; consumer++) wanted[consumer] |= due[consumer];
  }

  DEVICE void schedule_lines(int batch, int head, int own) {
    layout_line line = {};
    if (own < p.lengths[SIDE])
      line = p.layout.lines[SIDE][layout_line_at(&p.layout, SIDE, batch, head, own / p.layout.block)];
    const int end = line.first + line.count, streamed_head = SIDE == BY_ROW ? head / p.group : head;
    KEEP_ROLLED for (int window = 0; window != NONE;) {
      const int next = read_window(layout_entries(&p.layout, SIDE, batch), line.first, end, window);
      uint32_t wanted[CONSUMERS];
      UNROLL for (int consumer = 0; consumer < CONSUMERS; consumer++) {
        wanted[consumer] = load_shared<uint32_t>(Plan::window_word(consumer, lane)) &
                           visible_tiles(shuffle(own, consumer), window + 32 * lane);
      }
      KEEP_ROLLED for (int way = 0; way < WAYS; way++)
          schedule_teams(wanted, way, window, batch, streamed_head);
      window = next;
    }
  }

  // A consumer that the task has no line for owns tokens past the end.
  DEVICE void schedule_task(const attention_task &task) {
    const int heads = SIDE == BY_ROW ? 1 : p.group, halves = p.layout.block > SM90_OWN_TOKENS;
    const int number = task.number * CONSUMERS + lane;
    line_work line = {nullptr, p.layout.lengths[SIDE], 0, 0, 0};
    if (lane < CONSUMERS && number >> halves < p.layout.lengths[SIDE])
      line = layout_work(&p.layout, SIDE, task.batch, task.head * heads, number >> halves);
    const int own = (line.index << halves | (number & halves)) * SM90_OWN_TOKENS;
    post({order::task(own), task.batch, task.head, line.blank});
    KEEP_ROLLED for (int head = task.head * heads; head < (task.head + 1) * heads; head++)
        schedule_lines(task.batch, head, own);
  }

  DEVICE void schedule() {
    KEEP_ROLLED for (int work_id = block_index(); work_id < count_work_ids(&params.common);) {
      const attention_task task = find_task(&params.common, SIDE, CONSUMERS * SM90_OWN_TOKENS, work_id);
      if (task.number < params.common.tasks_per_plane) schedule_task(task);
      work_id = grid_blocks() + shuffle(lane == 0 ? atomic_increment(params.work_counter) : 0, 0);
    }
    post({{order::STOP}, 0, 0, 0});
  }
};
