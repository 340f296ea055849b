// Block-sparse products in 16 bits on any GPU: a cp.async pipeline that feeds mma through ldmatrix. It takes
// any strides, at the price of copying element by element.
//
// The tile is one line's BLOCK of i by SM80_WIDTH of j. The four warps copy each stage together, and then
// each multiplies 32 of j:
//
//     BLOCK of i   | warp 0 | warp 1 | warp 2 | warp 3 |
//
// Shared memory is [SM80_STAGES] of two panels: `other` [SM80_WIDTH][DEPTH], and `own` [BLOCK][DEPTH]. An
// operand that is contiguous the other way stays so, as [DEPTH][rows]. Rows are padded by 16 bytes.
#include "block/gpu/sm80_epilogue.cuh"

// WIDTH by DEPTH elements of an operand in shared memory, and this thread's part in fetching them.
template <int WIDTH, int DEPTH>
struct panel {
  static constexpr int PIECES = WIDTH * DEPTH / 8, PASSES = (PIECES + SM80_THREADS - 1) / SM80_THREADS;
  const thin_tensor &from;
  const run_direction runs;
  const int first_byte;  // in a stage

  // Of its pieces, for a whole tile. One that is absent is negative.
  int rows[PASSES];
  bool is_regular;  // each is aligned, and either whole or absent

  DEVICE bool is_transposed() const { return runs == ALONG_FIRST; }
  DEVICE int row_of(unsigned piece) const {
    return is_transposed() ? piece % (WIDTH / 8) * 8 : piece / (DEPTH / 8);
  }
  DEVICE int k_of(unsigned piece) const {
    return is_transposed() ? piece / (WIDTH / 8) : piece % (DEPTH / 8) * 8;
  }
  DEVICE shared_address place(shared_address stage, int row, int k) const {
    return stage + first_byte + 2 * (is_transposed() ? k * (WIDTH + 8) + row : row * (DEPTH + 8) + k);
  }

  // `row_at` gives the operand's row for one of the panel's.
  template <class RowAt>
  DEVICE void aim(RowAt row_at) {
    // The shuffle keeps the compiler from doing this ahead of all tiles, in registers that it lacks.
    const int thread = shuffle(thread_index(), thread_index() % WARP);
    is_regular = runs != SCATTERED;
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      const int piece = (thread + pass * SM80_THREADS) % PIECES, row = row_at(row_of(piece));
      const int rows_left = int(from.shape[2]) - row;
      rows[pass] = rows_left > 0 ? row : -1;
      is_regular &= !is_transposed() || rows_left <= 0 || rows_left >= 8;
    }
  }

  // What lies outside the operand becomes zero.
  template <class RowAt>
  DEVICE void fetch(shared_address stage, int batch, int plane, int first_k, RowAt row_at) const {
    if (is_regular && first_k + DEPTH <= from.shape[3]) {
      const uint16_t *start = address_in<f16>(from, batch, plane, 0, first_k);
      UNROLL for (int pass = 0; pass < PASSES; pass++) {
        const int piece = thread_index() + pass * SM80_THREADS;
        if (PIECES < SM80_THREADS && piece >= PIECES) break;
        cp_async(place(stage, row_of(piece), k_of(piece)),
                 start + larger(rows[pass], 0) * from.strides[2] + k_of(piece) * from.strides[3],
                 rows[pass] >= 0);
      }
      return;
    }
    KEEP_ROLLED for (int piece = thread_index(); piece < PIECES; piece += SM80_THREADS) {
      const int row = row_at(row_of(piece)), k = first_k + k_of(piece);
      const int rows_left = int(from.shape[2]) - row, k_left = int(from.shape[3]) - k;
      const int real = rows_left <= 0 || k_left <= 0 ? 0 : is_transposed() ? rows_left : k_left;
      const uint16_t *source = address_in<f16>(from, batch, plane, row, k);
      const int64_t stride = from.strides[is_transposed() ? 2 : 3];
      packet<uint16_t, 8> elements;
      UNROLL for (int at = 0; at < 8; at++, source += stride) {
        elements.at[at] = at < real ? load_global(source) : 0;
      }
      store_shared(place(stage, row_of(piece), k_of(piece)), elements);
    }
  }

  // 16 by 16 elements, as mma's first operand.
  DEVICE void load(uint32_t (&to)[4], shared_address stage, int row, int k) const {
    const int lane = thread_index() % WARP;
    row += lane / 8 % 2 * 8, k += lane / 16 * 8;
    if (is_transposed()) {
      ldmatrix_trans(to, place(stage, row, k + lane % 8));
    } else {
      ldmatrix(to, place(stage, row + lane % 8, k));
    }
  }
};

template <class T, int BLOCK>
struct sm80_matmul_kernel {
  static constexpr int DEPTH = SM80_DEPTH(BLOCK);
  const product_params &params;
  const block_product &p = params.product;
  const int warp_j = thread_index() / WARP * 32;

  panel<SM80_WIDTH, DEPTH> other = {p.other, params.other_runs, 0, {}, false};
  panel<BLOCK, DEPTH> own = {p.own, params.own_runs, SM80_PANEL_BYTES(SM80_WIDTH, DEPTH), {}, false};

  static DEVICE shared_address stage_of(unsigned step) {
    return shared_base() + step % SM80_STAGES * SM80_STAGE_BYTES(BLOCK);
  }

  DEVICE void multiply(float (&acc)[2][BLOCK / 2], int step) const {
    KEEP_ROLLED for (int k = 0; k < DEPTH; k += 16) {
      uint32_t a[2][4], b[4];
      UNROLL for (int warp_tile = 0; warp_tile < 2; warp_tile++)
          other.load(a[warp_tile], stage_of(step), warp_j + 16 * warp_tile, k);
      UNROLL for (int i = 0; i < BLOCK; i += 16) {
        own.load(b, stage_of(step), i, k);
        UNROLL for (int at = 0; at < 4; at++) {
          const int warp_tile = at / 2, half = at % 2;
          mma<T>(reinterpret_cast<float(&)[4]>(acc[warp_tile][i / 2 + 4 * half]), a[warp_tile],
                 {b[half], b[half + 2]});
        }
      }
    }
  }

  DEVICE void compute(const product_tile &tile) {
    float acc[2][BLOCK / 2];
    init_acc<T, BLOCK>(p, tile, acc);
    const int steps = tile.steps<BLOCK, DEPTH>(p);
    const bool has_work = warp_j < (p.is_sampled ? tile.line.count * BLOCK : p.out.shape[3] - tile.first_j);
    auto other_j = [&](int place) { return tile.other_j<BLOCK>(p, place); };
    auto own_i = [&](int place) { return tile.own_i<BLOCK>(p, place); };
    other.aim(other_j);
    own.aim(own_i);
    step_source next = tile.source_of<BLOCK, DEPTH>(p, 0);  // read a step early, to hide its latency
    KEEP_ROLLED for (int step = 1 - SM80_STAGES; step < steps; step++) {
      cp_async_wait<SM80_STAGES - 2>();
      sync_block();
      if (const int ahead = step + SM80_STAGES - 1; ahead < steps) {
        other.fetch(stage_of(ahead), tile.batch, tile.head, next.other_k, other_j);
        own.fetch(stage_of(ahead), tile.batch, next.own_plane, next.own_k, own_i);
        next = tile.source_of<BLOCK, DEPTH>(p, ahead + 1);
      }
      cp_async_commit();
      if (step >= 0 && has_work) multiply(acc, step);
    }
    store_warp_tiles<T, BLOCK>(params, tile, warp_j, acc);
  }

  DEVICE void run() {
    const product_task task(params, block_index());
    task.blank_spares<T>(params, thread_index(), SM80_THREADS);
    task.for_each_tile<BLOCK>(params, [&](const product_tile &tile) { compute(tile); });
  }
};

#define ONE_TYPE(T, block)                                                   \
  KERNEL(sm80_block_matmul_##block##_##T, product_params, SM80_THREADS, 1) { \
    sm80_matmul_kernel<T, block>{params}.run();                              \
  }
FOR_16_BIT(ONE_TYPE, 16)
FOR_16_BIT(ONE_TYPE, 32)
FOR_16_BIT(ONE_TYPE, 64)
FOR_16_BIT(ONE_TYPE, 128)
