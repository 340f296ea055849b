// The 2:4 main loop for any GPU (sm80_mainloop.cuh), with packed tokens as its slabs, and the dense weight as
// its x. A warp has 64 tokens by 64 outputs. Its results are four boxes (boxes.cuh), which overwrite the
// stages on their way out.
#include "two_four/gpu/inputs/boxes.cuh"
#include "two_four/gpu/sm80_mainloop.cuh"

DEVICE void copy_box_pieces(const linear_params &p, shared_address box, int first_token, int first_output) {
  using piece = packet<uint32_t, 4>;
  const int lane = thread_index() % WARP, output = first_output + lane % 8 * 8;
  UNROLL for (int pass = 0; pass < QUARTER_ROWS / 4; pass++) {
    const int row = 4 * pass + lane / 8, token = first_token + row;
    if (token >= p.rows || output >= p.y_columns) continue;
    store_global((piece *)(p.y + token * p.y_token_stride + output),
                 load_shared<piece>(box + swizzled(row, lane % 8)));
  }
}

template <class F>
DEVICE void multiply_inputs(const linear_params &p) {
  using mainloop = sm80_mainloop<F, SM80_INPUT_TILE, SM80_INPUT_TILE, BOX_OUTPUTS, SM80_INPUT_STAGES>;
  static_assert(mainloop::THREADS == SM80_INPUT_THREADS);
  const mainloop loop = {p, sm80_tile_of_block<SM80_INPUT_TILE, SM80_INPUT_TILE>(p)};
  const int token = loop.tile.row + loop.warp_slab * SLAB_ROWS, output = loop.tile.token + loop.warp_token;
  output_terms<F> terms;
  terms.load(p, output);
  typename mainloop::tile_acc acc = {};
  loop.multiply(acc);
  sync_block();

  const shared_address boxes = shared_base() + loop.warp * 4 * BOX_BYTES;
  UNROLL for (int quarter = 0; quarter < 4; quarter++) {
    UNROLL for (int octet = 0; octet < mainloop::OCTETS; octet++) {
      uint32_t pairs[2];
      terms.finish(p, octet, acc[quarter][octet], {}, pairs);
      UNROLL for (int half = 0; half < 2; half++) {
        store_shared(
            boxes + quarter * BOX_BYTES + swizzled(8 * half + loop.lane / 4, octet) + loop.lane % 4 * 4,
            pairs[half]);
      }
    }
  }
  sync_warp();
  KEEP_ROLLED for (int quarter = 0; quarter < 4; quarter++) {
    const shared_address box = boxes + quarter * BOX_BYTES;
    if (p.y_is_aligned) {
      copy_box_pieces(p, box, token + quarter * QUARTER_ROWS, output);
    } else {
      copy_box_elements(p, box, token + quarter * QUARTER_ROWS, output);
    }
  }
}

KERNEL(sm80_two_four_inputs_f16, linear_params, SM80_INPUT_THREADS, 1) {
  multiply_inputs<formats::f16>(params);
}
KERNEL(sm80_two_four_inputs_bf16, linear_params, SM80_INPUT_THREADS, 1) {
  multiply_inputs<formats::bf16>(params);
}
