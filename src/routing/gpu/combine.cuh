// Combining the experts' results. A thread takes one piece of a token, or one element if the rows are not
// aligned, and adds its choices in order. It loads several before it needs the first.
#pragma once

#include "cuda/ptx/all.cuh"
#include "routing/gpu/params.h"

struct combine_kernel {
  static constexpr int HELD = 8;
  using piece = packet<uint32_t, 4>;

  const combine_problem &p;
  const int k = int(p.places.shape[1]), units = int(p.y.shape[1]) / combined_columns(&p);
  const int blocks_along = (units + COMBINE_THREADS - 1) / COMBINE_THREADS;
  const int token = block_index() / blocks_along;
  const int unit = block_index() % blocks_along * COMBINE_THREADS + thread_index();

  static DEVICE uint32_t load_bits(const thin_tensor &from, int64_t row, int column) {
    const int64_t at = matrix_offset(&from, row, column);
    if (from.dtype == THIN_F32) return load_global((const uint32_t *)from.data + at);
    return load_global((const uint16_t *)from.data + at);
  }

  static DEVICE float widened(uint32_t bits, thin_dtype dtype) {
    if (dtype == THIN_F32) return bits_to_float(bits);
    return dtype == THIN_BF16 ? widen<bf16>(uint16_t(bits)) : widen<f16>(uint16_t(bits));
  }

  // Calls add(weight, load(place)) for each choice that has a row.
  template <class Load, class Add>
  DEVICE void for_each_choice(Load load, Add add) const {
    KEEP_ROLLED for (int first = 0; first < k; first += HELD) {
      uint32_t places[HELD], weights[HELD];
      decltype(load(0)) values[HELD] = {};
      UNROLL for (int at = 0; at < HELD; at++) {
        const int choice = first + at < k ? first + at : first;
        places[at] = load_global((const int32_t *)p.places.data + matrix_offset(&p.places, token, choice));
        weights[at] = load_bits(p.weights, token, choice);
      }
      const auto has_row = [&](int at) { return first + at < k && places[at] < uint32_t(p.rows.shape[0]); };
      UNROLL for (int at = 0; at < HELD; at++) {
        if (has_row(at)) values[at] = load(places[at]);
      }
      UNROLL for (int at = 0; at < HELD; at++) {
        if (has_row(at)) add(widened(weights[at], p.weights.dtype), values[at]);
      }
    }
  }

  template <class T>
  DEVICE void combine_piece() const {
    float totals[8] = {};
    for_each_choice(
        [&](int64_t place) {
          return load_global((const piece *)((const uint16_t *)p.rows.data + place * p.rows.strides[0]) +
                             unit);
        },
        [&](float weight, const piece &values) {
          UNROLL for (int at = 0; at < 8; at++) totals[at] +=
              weight * widen<T>(uint16_t(values.at[at / 2] >> at % 2 * 16));
        });
    piece result;
    UNROLL for (int at = 0; at < 4; at++) result.at[at] = round_pair<T>(totals[2 * at], totals[2 * at + 1]);
    store_global((piece *)((uint16_t *)p.y.data + token * p.y.strides[0]) + unit, result);
  }

  DEVICE void combine_element() const {
    float total = 0;
    for_each_choice([&](int64_t place) { return load_bits(p.rows, place, unit); },
                    [&](float weight, uint32_t bits) { total += weight * widened(bits, p.rows.dtype); });
    store_float(p.y.data, p.y.dtype, matrix_offset(&p.y, token, unit), total);
  }

  DEVICE void run() const {
    if (unit >= units) return;
    if (!p.is_aligned) return combine_element();
    p.y.dtype == THIN_BF16 ? combine_piece<bf16>() : combine_piece<f16>();
  }
};
