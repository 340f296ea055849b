// Hopper's 2:4 kernel (hopper/kernel.cuh) with packed tokens as its slabs, and the dense weight as its x. So
// a tile's ROWS are tokens, and its TOKENS are outputs. The main loop is the same. The scheduler keeps the
// tokens in L2, and the epilogue has nothing to transpose.
//
// The store buffers are [consumer warps][BOXES_PER_WARP] boxes (boxes.cuh), which each warp fills in turn and
// hands to TMA without waiting for any other warp.
#include "two_four/gpu/hopper/kernel.cuh"
#include "two_four/gpu/inputs/boxes.cuh"

// As banded_scheduler, but a band is a range of rows. Packed tokens are smaller than the weight's rows, so
// more of them stay in L2, and the weight streams past them fewer times.
template <int ROWS, int OUTPUTS>
struct input_scheduler {
  const tile_schedule &plan;
  const int all_outputs, steps;
  const int cluster = plan.peers;

  DEVICE void start() const {}

  template <class Visit>
  DEVICE void for_each_tile(Visit visit) const {
    const int stride = grid_blocks() / cluster, peer = block_index() % cluster;
    for (int tile = block_index() / cluster; tile < plan.row_tiles * plan.token_tiles; tile += stride) {
      const tile_place turned = place_in_bands(tile, plan.token_tiles, plan.row_tiles, plan.band);
      const int output = turned.row * OUTPUTS, left = all_outputs - output;
      visit(work_tile{(turned.column * cluster + peer) * ROWS, output, left < OUTPUTS ? left : OUTPUTS, 0,
                      steps, 0});
    }
  }
};

template <class Block>
struct input_epilogue {
  using F = typename Block::format;
  static constexpr int OUTPUTS = Block::TOKENS, OWN_SLABS = Block::OWN_SLABS;
  static constexpr int BOXES = (OUTPUTS + BOX_OUTPUTS - 1) / BOX_OUTPUTS;

  const Block &block;
  const linear_params &p = block.params.linear;
  const int lane = block.thread % WARP;
  int turn = 0;

  // Where the tile is not whole boxes, its last one overlaps the one before.
  static DEVICE constexpr int start_of(int box) {
    return box < BOXES - 1 ? box * BOX_OUTPUTS : OUTPUTS - BOX_OUTPUTS;
  }

  DEVICE int first_token(const work_tile &tile, int slab) const {
    return tile.row + (block.warpgroup * OWN_SLABS + slab) * SLAB_ROWS + block.warp % 4 * QUARTER_ROWS;
  }

  DEVICE void store_box(const uint32_t (&pairs)[4][4], int token, int output) {
    const shared_address box = block.store_buffers + (block.warp * BOXES_PER_WARP + turn) * BOX_BYTES;
    turn = turn + 1 < BOXES_PER_WARP ? turn + 1 : 0;
    if (lane == 0) tma_store_wait<BOXES_PER_WARP - 1>();
    sync_warp();
    UNROLL for (int at = 0; at < 4; at++) stmatrix(box + swizzled(lane % 16, 2 * at + lane / 16), pairs[at]);
    fence_proxy_async();
    sync_warp();
    if (!p.y_is_aligned) {
      copy_box_elements(p, box, token, output);
    } else if (lane == 0) {
      tma_store(&block.params.y_map, token, output, box);
    }
  }

  // Loads the tile's scales and bias, calls multiply(acc) so that the main loop hides their latency, and
  // stores the result.
  template <class Multiply>
  DEVICE void compute(const work_tile &tile, Multiply multiply) {
    output_terms<F> terms[BOXES];
    UNROLL for (int box = 0; box < BOXES; box++) terms[box].load(p, tile.token + start_of(box));
    float token_scales[OWN_SLABS][2] = {};
    if constexpr (F::ROUNDS_X) {
      UNROLL for (int at = 0; at < 2 * OWN_SLABS; at++) {
        const int token = fragment_row_of(first_token(tile, at / 2), at % 2);
        token_scales[at / 2][at % 2] = load_global(p.parts[0].scale + smaller(token, p.rows - 1));
      }
    }
    typename Block::tile_acc acc = {};
    multiply(acc);
    UNROLL for (int slab = 0; slab < OWN_SLABS; slab++) {
      UNROLL for (int box = 0; box < BOXES; box++) {
        if (first_token(tile, slab) >= p.rows || box * BOX_OUTPUTS >= tile.tokens) break;
        uint32_t pairs[4][4];
        UNROLL for (int octet = 0; octet < 8; octet++) {
          terms[box].finish(p, octet, acc[slab] + start_of(box) / 2 + 4 * octet, token_scales[slab],
                            pairs[octet / 2] + octet % 2 * 2);
        }
        store_box(pairs, first_token(tile, slab), tile.token + start_of(box));
      }
    }
  }

  DEVICE void start() const {
    if (thread_index() == 0 && p.y_is_aligned) prefetch_tensor_map(&block.params.y_map);
  }
  DEVICE void drain() const {
    if (lane == 0) tma_store_wait<0>();
  }
  DEVICE void join_as_producer() const {}
};

#define INPUT_KERNEL(F, rows, outputs)                                                                       \
  KERNEL(sm90_two_four_inputs_##rows##x##outputs##_##F, sm90_params, SM90_THREADS(rows, outputs), 1) {       \
    using block = sm90_block<formats::F, rows, outputs>;                                                     \
    run_sm90_linear<block, sm90_producers<block, true>, sm90_mainloop<block>, input_epilogue<block>>(        \
        params, input_scheduler<rows, outputs>{params.schedule, params.linear.tokens, params.linear.steps}); \
  }

#define TILE(...) FOR_16_BIT(INPUT_KERNEL, __VA_ARGS__)
INPUT_TILES(TILE)

#define FP8_TILE(...) INPUT_KERNEL(w8a8_e4m3, __VA_ARGS__)
FP8_INPUT_TILES(FP8_TILE)

#define PROMOTED_TILE(...) INPUT_KERNEL(promoted_w8a8_e4m3, __VA_ARGS__)
PROMOTED_INPUT_TILES(PROMOTED_TILE)
