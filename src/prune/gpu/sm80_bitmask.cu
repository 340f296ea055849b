// Zeroing a matrix under a mask of bits. A block takes one chunk of a row, and a thread every 256th piece.
//
// Memory cannot write part of a sector without reading it, so a 2:4 mask costs a read and a write whatever
// the kernel does. A piece that is all kept costs neither, and one that is all zeros only the write.
#include "cuda/ptx/all.cuh"
#include "prune/format/bitmask.h"

template <int WIDTH>
DEVICE void apply_mask(const bitmask_problem &p) {
  using piece = packet<uint32_t, MASKED_PIECE_WORDS>;
  constexpr unsigned ALL = (1U << WIDTH) - 1;
  const unsigned chunks = unsigned(chunks_in_row(&p.matrix)), row = block_index() / chunks;
  const int64_t first = int64_t(block_index() % chunks) * PIECES_A_CHUNK + thread_index();
  piece *pieces =
      (piece *)((char *)p.matrix.data + matrix_offset(&p.matrix, row, 0) * (sizeof(piece) / WIDTH));
  const int64_t whole_pieces = p.is_aligned ? p.matrix.shape[1] / WIDTH : 0;

  // Each loop's loads are all in flight together.
  unsigned bits[PIECES_A_THREAD];
  piece values[PIECES_A_THREAD] = {};
  auto place = [&](int at) { return first + at * MASKING_THREADS; };
  UNROLL for (int at = 0; at < PIECES_A_THREAD; at++) {
    bits[at] = place(at) < whole_pieces ? bits_from(&p, row, place(at) * WIDTH) & ALL : ALL;
  }
  UNROLL for (int at = 0; at < PIECES_A_THREAD; at++) {
    if (bits[at] != 0 && bits[at] != ALL) values[at] = load_global(pieces + place(at));
  }
  UNROLL for (int at = 0; at < PIECES_A_THREAD; at++) {
    UNROLL for (int word = 0; word < MASKED_PIECE_WORDS; word++) {
      values[at].at[word] &= kept_of_word(bits[at], word, WIDTH);
    }
    if (bits[at] != ALL) store_global(pieces + place(at), values[at]);
  }
  KEEP_ROLLED for (int at = 0; at < PIECES_A_THREAD; at++) {
    if (place(at) >= whole_pieces) mask_one_by_one(&p, row, place(at) * WIDTH, WIDTH);
  }
}

KERNEL(sm80_apply_mask_16_bit, bitmask_problem, MASKING_THREADS, 4) { apply_mask<8>(params); }
KERNEL(sm80_apply_mask_32_bit, bitmask_problem, MASKING_THREADS, 4) { apply_mask<4>(params); }
