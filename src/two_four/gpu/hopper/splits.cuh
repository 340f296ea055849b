// Split-K in Hopper's kernel: the blocks of a cluster add up their accumulators.
//
// A consumer's tokens are cut into shares of store_tokens, and each share goes to one block. The others send
// it their registers as they are, so that every thread receives its own places and goes on to the usual
// epilogue. With two splits:
//
//                   share 0      share 1
//     block 0        keeps        sends
//     block 1        sends        keeps
//
// The inboxes overwrite the stages, as [consumer][split][octet of tokens][slab][thread] packets.
#pragma once

#include "two_four/gpu/epilogue.cuh"
#include "two_four/gpu/hopper/block.cuh"

template <class Block>
struct sm90_splits {
  using tile_acc = typename Block::tile_acc;
  using piece = packet<uint32_t, 4>;  // two tokens of two rows
  static constexpr int OWN_SLABS = Block::OWN_SLABS, SLAB_PIECES_BYTES = WARPGROUP * sizeof(piece);
  static constexpr int TOKEN_BYTES = OWN_SLABS * SLAB_PIECES_BYTES / 8;

  const Block &block;
  const int splits = block.params.schedule.splits, share = block.params.store_tokens;
  const shared_address arrived = block.inbox_barriers + INBOX_BARRIER_BYTES * block.warpgroup;

  DEVICE shared_address inbox(int consumer) const {
    return block.x_stages + consumer * splits * share * TOKEN_BYTES;
  }

  // Each consumer's first thread calls this.
  DEVICE void start() const {
    mbarrier_init(arrived, 1);
    fence_mbarrier_init();
  }

  // Calls visit(accumulators, address) for this thread's pieces of the tokens from `first` up to `end`.
  template <class Visit>
  DEVICE void for_each_piece(tile_acc &acc, int first, int end, shared_address slot, Visit visit) const {
    const int own_end = end - block.thread % 4 * 2;
    slot += block.thread * int(sizeof(piece)) - first * TOKEN_BYTES;
    UNROLL for (int token = 0; token < Block::TOKENS; token += 8) {
      if (token < first || token >= own_end) continue;
      UNROLL for (int slab = 0; slab < OWN_SLABS; slab++) {
        visit(acc[slab] + token / 2, slot + token * TOKEN_BYTES + slab * SLAB_PIECES_BYTES);
      }
    }
  }

  // Gives the first token of the share whose sums `acc` then holds, or the tile's end if there is none.
  DEVICE int add(tile_acc &acc, const work_tile &tile) const {
    using four = four_acc<typename Block::format>;
    const auto piece_at = [](const auto *at) {
      return __builtin_bit_cast(piece, four{{at[0], at[1], at[2], at[3]}});
    };
    const auto slot = [&](int split) { return inbox(block.warpgroup) + split * share * TOKEN_BYTES; };
    const auto end_of = [&](int first) { return int(smaller(first + share, tile.tokens)); };

    // Consumers start at different blocks, in case there are few shares. But gate and up must meet.
    int owner = block.params.linear.is_gated ? 0 : block.warpgroup * block.params.shares;
    while (owner >= splits) owner -= splits;
    int kept = tile.tokens;
    sync_cluster_relaxed();  // no block needs its stages any more
    KEEP_ROLLED for (int first = 0; first < tile.tokens; first += share) {
      if (owner == tile.split) {
        kept = first;
      } else {
        const shared_address barrier = in_block(arrived, owner);
        for_each_piece(acc, first, end_of(first), in_block(slot(tile.split), owner),
                       [&](const auto *own, shared_address to) { store_async(to, piece_at(own), barrier); });
      }
      if (++owner == splits) owner = 0;
    }
    if (kept == tile.tokens) return kept;

    // All tokens are added in the order of the splits. Only the first two may change places.
    const int end = end_of(kept), pairs = (end - kept + 1) / 2;
    if (block.thread == 0) mbarrier_arrive_expect_tx(arrived, (splits - 1) * pairs * 2 * TOKEN_BYTES);
    const bool is_held = tile.split < 2;
    if (!is_held) {
      for_each_piece(acc, kept, end, slot(tile.split), [&](auto *own, shared_address to) {
        store_shared(to, piece_at(own));
        UNROLL for (int at = 0; at < 4; at++) own[at] = 0;
      });
    }
    mbarrier_wait(arrived, 0);
    KEEP_ROLLED for (int split = 0; split < splits; split++) {
      if (is_held && split == tile.split) continue;
      for_each_piece(acc, kept, end, slot(split), [&](auto *own, shared_address from) {
        const four theirs = load_shared<four>(from);
        UNROLL for (int at = 0; at < 4; at++) own[at] += theirs.at[at];
      });
    }
    return kept;
  }
};
