// 2:4 linear for many tokens on any GPU, plain or grouped. sm80_mainloop.cuh draws the tile. The epilogue
// overwrites the stages with the accumulators, [TOKENS][ROWS + 4].
#include "two_four/gpu/epilogue.cuh"
#include "two_four/gpu/grouped/unrouted.cuh"
#include "two_four/gpu/sm80_mainloop.cuh"

template <class F, int ROWS, int TOKENS, int WARP_TOKENS, int STAGES>
struct sm80_linear_kernel {
  using mainloop = sm80_mainloop<F, ROWS, TOKENS, WARP_TOKENS, STAGES>;
  static constexpr int THREADS = mainloop::THREADS;

  const sm80_params &params;
  const linear_params &p = params.linear;

  // A grouped product has blocks for the most tiles that any routing needs. The spare ones get no tokens.
  DEVICE work_tile find_tile() const {
    if (!params.grouped.experts) return sm80_tile_of_block<ROWS, TOKENS>(p);
    const grouped_scheduler<ROWS, TOKENS, false> scheduler = {params.grouped, p.tokens, p.steps};
    scheduler.start();
    zero_unrouted_tokens(p, params.grouped, THREADS);
    work_tile own = {};
    scheduler.for_each_tile([&](const work_tile &tile) { own = tile; });
    sync_block();  // the stages overwrite the scheduler's list
    return own;
  }

  DEVICE void run() const {
    const work_tile tile = find_tile();
    if (tile.tokens == 0) return;
    const mainloop loop = {p, tile};
    const int warp_row = loop.warp_slab * SLAB_ROWS;
    row_terms<F> terms[4];
    UNROLL for (int quarter = 0; quarter < 4; quarter++) {
      const part_row first = locate<ROWS>(p, tile.row + warp_row + 16 * quarter, tile.expert);
      terms[quarter].load_scales(first);
      terms[quarter].load_bias(first);
    }
    typename mainloop::tile_acc acc = {};
    loop.multiply(acc);

    sync_block();
    UNROLL for (int quarter = 0; quarter < 4; quarter++) {
      UNROLL for (int octet = 0; octet < mainloop::OCTETS; octet++) {
        terms[quarter].apply(p, acc[quarter][octet]);
        store_partials<ROWS>(shared_base(), loop.warp_token + 8 * octet, warp_row + 16 * quarter,
                             acc[quarter][octet]);
      }
    }
    sync_block();
    const auto total = [](uint32_t offset) { return load_shared<four_acc<F>>(shared_base() + offset); };
    finish_partials<F, ROWS>(p, tile.token, tile.row, tile.tokens, THREADS, total, tile.expert);
  }
};

#define SM80_LINEAR_KERNEL(F, rows, tokens, warp_tokens, stages)                            \
  KERNEL(sm80_two_four_linear_##rows##x##tokens##_##F, sm80_params,                         \
         (sm80_linear_kernel<formats::F, rows, tokens, warp_tokens, stages>::THREADS), 1) { \
    sm80_linear_kernel<formats::F, rows, tokens, warp_tokens, stages>{params}.run();        \
  }
#define BOTH_TYPES(...) SM80_LINEAR_KERNEL(f16, __VA_ARGS__) SM80_LINEAR_KERNEL(bf16, __VA_ARGS__)
SM80_TILES(BOTH_TYPES)

#define EIGHT_BIT(...)                    \
  SM80_LINEAR_KERNEL(w8_f16, __VA_ARGS__) \
  SM80_LINEAR_KERNEL(w8_bf16, __VA_ARGS__) SM80_LINEAR_KERNEL(w8a8_int8, __VA_ARGS__)
SM80_8_BIT_TILES(EIGHT_BIT)

#define INT4(...) SM80_LINEAR_KERNEL(w4_f16, __VA_ARGS__) SM80_LINEAR_KERNEL(w4_bf16, __VA_ARGS__)
SM80_W4_TILES(INT4)
