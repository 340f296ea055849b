// Packing tokens (pack.cuh) with Hopper's dependent launch, and rounding them to fp8 on the way.
//
// A token's scale depends on all its values. So a block that rounds has only 2 lines, which still fill whole
// sectors of a slab, and it walks along all the columns twice. Between the walks, shared memory holds:
//   peaks   [warps][2 lines][2 tokens]    the largest magnitudes that each warp has kept
//   kept    [2 tokens][2 lines][chunks]   16 bytes each
#include "two_four/gpu/inputs/pack.cuh"

template <class T>
struct rounding_packer : token_pruner<T, ROUNDING_TOKENS / 2> {
  using base = token_pruner<T, ROUNDING_TOKENS / 2>;
  using base::lane, base::line, base::own_chunk, base::p, base::token, base::LINE_LANES;
  using piece = typename base::piece;
  using peaks = packet<uint32_t, 2>;  // of a thread's two tokens, in the top 15 bits

  static constexpr int SLAB_CHUNKS = SLAB_COLUMNS_OF(FORM_W8A8_SLABS) / CHUNK_COLUMNS;
  const int chunks = p.steps * SLAB_CHUNKS, block_chunks = block_threads() / 2;
  // From one of a thread's chunks to its next. Instructions set this kernel's pace, so it steps its pointers.
  const int stride = block_chunks / SLAB_CHUNKS * SLAB_BYTES_OF(FORM_W8A8_SLABS);

  static DEVICE int first_token_of_block() {
    return block_index() / 4 * QUARTER_ROWS + block_index() % 4 * 2;
  }

  DEVICE shared_address held(int half, int chunk) const {
    return shared_base() + ROUNDING_PEAK_BYTES + ((2 * half + line) * chunks + chunk) * sizeof(piece);
  }

  DEVICE chunk_place place(int half, int chunk) const {
    return base::template place<FORM_W8A8_SLABS>(token + 8 * half, chunk);
  }

  static DEVICE void raise(uint32_t &peak, uint32_t other) { peak = peak > other ? peak : other; }

  // A word of metadata is two chunks of one token, so neighbours trade.
  DEVICE void store_metadata(uint32_t nibbles, int chunk, char *to) const {
    const uint32_t theirs = shuffle(nibbles, lane ^ 1);
    if (chunk >= chunks) return;
    store_global((uint32_t *)to, byte_permute(nibbles, theirs, lane % 2 ? 0x3276 : 0x5410));
  }

  DEVICE peaks prune_and_hold() const {
    peaks largest = {};
    char *metadata = (char *)place(lane % 2, own_chunk & ~1).nibbles;
    KEEP_ROLLED for (int chunk = own_chunk; chunk - lane % LINE_LANES < chunks; chunk += block_chunks) {
      const auto kept = base::prune(chunk);
      store_metadata(kept.nibbles, chunk, metadata);
      metadata += stride;
      UNROLL for (int half = 0; half < 2; half++) {
        if (chunk < chunks) store_shared(held(half, chunk), kept.values[half]);
        UNROLL for (uint32_t pair : kept.values[half].at) {
          raise(largest.at[half], pair << 1);
          raise(largest.at[half], pair << 17);
        }
      }
    }
    return largest;
  }

  DEVICE void share_along_line(peaks &largest) const {
    UNROLL for (int distance = 1; distance < LINE_LANES; distance *= 2) {
      UNROLL for (uint32_t &peak : largest.at) raise(peak, shuffle(peak, lane ^ distance));
    }
  }

  DEVICE void share_in_block(peaks &largest) const {
    const auto of_warp = [&](int warp) { return shared_base() + (2 * warp + line) * int(sizeof(peaks)); };
    share_along_line(largest);
    if (lane % LINE_LANES == 0) store_shared(of_warp(thread_index() / WARP), largest);
    sync_block();
    KEEP_ROLLED for (int warp = lane % LINE_LANES; warp < block_threads() / WARP; warp += LINE_LANES) {
      const peaks theirs = load_shared<peaks>(of_warp(warp));
      UNROLL for (int half = 0; half < 2; half++) raise(largest.at[half], theirs.at[half]);
    }
    share_along_line(largest);
  }

  DEVICE void round_token(int half, uint32_t peak) const {
    const row_scaling scaling = scaling_for(magnitude_bits(widen<T>(uint16_t(peak >> 17))), THIN_F8_E4M3);
    if (own_chunk == 0 && token + 8 * half < p.tokens)
      store_global(p.scales + token + 8 * half, scaling.scale);
    const uint32_t finite = scaling.inverse == 0 ? 0 : ~0U;
    char *to = (char *)place(half, own_chunk).values;
    KEEP_ROLLED for (int chunk = own_chunk; chunk < chunks; chunk += block_chunks, to += stride) {
      const piece kept = load_shared<piece>(held(half, chunk));
      packet<uint32_t, 2> bytes;
      UNROLL for (int word = 0; word < 2; word++) {
        float values[4];
        UNROLL for (int at = 0; at < 4; at++) values[at] =
            base::value_at(kept.at, 4 * word + at) * scaling.inverse;
        bytes.at[word] = round_to_e4m3(values) & finite;
      }
      store_global((packet<uint32_t, 2> *)to, bytes);
    }
  }

  DEVICE void run() const {
    peaks largest = prune_and_hold();
    share_in_block(largest);
    UNROLL for (int half = 0; half < 2; half++) round_token(half, largest.at[half]);
  }
};

#define PACKING_KERNELS(T, unused)                                                  \
  KERNEL(sm90_pack_inputs_##T, packing_params, PACKING_THREADS, 4) {                \
    allow_next_kernel();                                                            \
    wait_for_previous_kernel();                                                     \
    pack_inputs<T>(params);                                                         \
  }                                                                                 \
  KERNEL(sm90_round_inputs_##T, packing_params, ROUNDING_MOST_THREADS, 1) {         \
    allow_next_kernel();                                                            \
    wait_for_previous_kernel();                                                     \
    rounding_packer<T>{{params, rounding_packer<T>::first_token_of_block()}}.run(); \
  }
FOR_16_BIT(PACKING_KERNELS, )
