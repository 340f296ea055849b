// Finishing a product whose sparse operand is the tokens, one box of 16 tokens by 64 outputs at a time.
//
// The accumulators hold y the usual way round. Lane 4g + t has outputs 2t and 2t + 1 of each eight, for the
// tokens g and g + 8. A box in shared memory is [16 tokens][128 bytes], swizzled.
#pragma once

#include "two_four/gpu/formats.cuh"
#include "two_four/gpu/inputs/params.h"

// The scales and the bias of a box's outputs. Each lane loads those of two, and hands them round when they
// are needed, so they take few registers during the products.
template <class F>
struct output_terms {
  uint32_t bias = 0;
  float scales[2] = {0, 0};

  DEVICE void load(const linear_params &p, int first_output) {
    const part_params &part = p.parts[0];
    UNROLL for (int at = 0; at < 2; at++) {
      const int64_t output = smaller(first_output + thread_index() % WARP * 2 + at, p.y_columns - 1);
      if (p.has_bias) bias |= uint32_t(load_global(part.bias + output * part.bias_stride)) << 16 * at;
      if constexpr (F::ROUNDS_X) scales[at] = load_global(p.x_scale + output * p.x_scale_stride);
    }
  }

  // Takes the four accumulators of the eight outputs number `octet`, and gives a pair for each token.
  DEVICE void finish(const linear_params &p, int octet, const float *acc, const float (&token_scales)[2],
                     uint32_t *pairs) const {
    const int holder = 4 * octet + thread_index() % 4;
    float results[4] = {acc[0], acc[1], acc[2], acc[3]};
    if constexpr (F::ROUNDS_X) {
      const float theirs[2] = {shuffle(scales[0], holder), shuffle(scales[1], holder)};
      UNROLL for (int at = 0; at < 4; at++) results[at] = results[at] * token_scales[at / 2] * theirs[at % 2];
    }
    if (p.has_bias) {
      const uint32_t theirs = shuffle(bias, holder);
      UNROLL for (int at = 0; at < 4; at++) results[at] +=
          F::widen_result(p, uint16_t(theirs >> at % 2 * 16));
    }
    UNROLL for (int at = 0; at < 2; at++) pairs[at] =
        F::round_results(p, results[2 * at], results[2 * at + 1]);
  }
};

// A warp copies a box to any y, an element at a time.
DEVICE void copy_box_elements(const linear_params &p, shared_address box, int first_token, int first_output) {
  KEEP_ROLLED for (int at = thread_index() % WARP; at < QUARTER_ROWS * BOX_OUTPUTS; at += WARP) {
    const int row = at / BOX_OUTPUTS, column = at % BOX_OUTPUTS;
    const int token = first_token + row, output = first_output + column;
    if (token >= p.rows || output >= p.y_columns) continue;
    store_global(p.y + token * p.y_token_stride + output * p.y_row_stride,
                 load_shared<uint16_t>(box + swizzled(row, column / 8) + column % 8 * 2));
  }
}
