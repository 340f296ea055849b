// The number formats that the GPU linear kernels are compiled for, and what differs between them.
//
// To keep the instances few, a W8 kernel learns at run time whether its values are fp8 or int8, and a W8A8
// kernel whether its results are fp16 or bf16.
#pragma once

#include "cuda/ptx/all.cuh"
#include "two_four/gpu/params.h"

template <packed_form SLAB_FORM>
struct slab_format {
  static constexpr packed_form FORM = SLAB_FORM;
  static constexpr bool WIDENS = FORM == FORM_W8_SLABS, ROUNDS_X = FORM == FORM_W8A8_SLABS, PROMOTES = false;
  static constexpr bool IS_INT4 = FORM == FORM_W4_SLABS, IS_NARROW = WIDENS || IS_INT4;
  static constexpr int X_TILES = X_TILES_OF(FORM);
  static constexpr int BYTES = SLAB_BYTES_OF(FORM), VALUE_BYTES = VALUE_BYTES_OF(FORM);
  static constexpr int METADATA_WORDS = METADATA_WORDS_OF(FORM);
  using metadata = packet<uint32_t, METADATA_WORDS>;  // one thread's

  // BYTES is a slab's room in shared memory, which a W4 slab may not fill.
  static DEVICE int packed_bytes(const linear_params &p) { return IS_INT4 ? 4 * p.quarter_bytes : BYTES; }
};

// x, y and the products are of the 16-bit type T.
template <class T, packed_form FORM>
struct wide_format : slab_format<FORM> {
  using number = T;
  using acc_type = float;

  static DEVICE float widen_result(const linear_params &, uint16_t bits) { return widen<T>(bits); }
  static DEVICE uint32_t round_results(const linear_params &, float low, float high) {
    return round_pair<T>(low, high);
  }

  static DEVICE uint32_t widen_pair(const widening &how, uint32_t extended) {
    return fma_pair<T>((extended * how.shift & how.keep) | how.set, how.times, how.plus);
  }

  // Eight W8 values make the fragment for half of a slab's columns.
  static DEVICE void widen_half(const linear_params &p, uint32_t first, uint32_t second, uint32_t (&to)[4]) {
    to[0] = widen_pair(p.widen, extend_signs<0>(first));
    to[1] = widen_pair(p.widen, extend_signs<1>(first));
    to[2] = widen_pair(p.widen, extend_signs<0>(second));
    to[3] = widen_pair(p.widen, extend_signs<1>(second));
  }

  static DEVICE void widen_values(const linear_params &p, const packet<uint32_t, 4> &narrow,
                                  uint32_t (&to)[2][4]) {
    UNROLL for (int half = 0; half < 2; half++) {
      widen_half(p, narrow.at[2 * half], narrow.at[2 * half + 1], to[half]);
    }
  }
};

// A lane's share of a quarter of a W4 slab.
struct int4_operands {
  packet<uint32_t, 4> values;
  packet<uint32_t, 2> metadata;
  uint32_t scales[4];

  DEVICE void load(const linear_params &p, shared_address quarter) {
    const int lane = thread_index() % WARP;
    values = load_shared<packet<uint32_t, 4>>(quarter + 16 * lane);
    metadata = load_shared<packet<uint32_t, 2>>(quarter + W4_METADATA_AT + 8 * lane);
    UNROLL for (int at = 0; at < 4; at++) {
      scales[at] = load_shared<uint32_t>(quarter + lane / 4 * 4 + p.scales_at[at]);
    }
  }

  // The fragment for the 32 columns number `at`. Only the product with the scale rounds.
  template <class T>
  DEVICE void widen(const linear_params &p, int at, uint32_t (&to)[4]) const {
    UNROLL for (int own = 0; own < 4; own++) {
      const uint32_t placed = (values.at[at] >> (own % 2 * 8 + own / 2 * 4) & p.widen.keep) | p.widen.set;
      const uint32_t scale = byte_permute(scales[at], 0, own % 2 ? 0x3232 : 0x1010);
      to[own] = fma_pair<T>(fma_pair<T>(placed, p.widen.times, p.widen.plus), scale, 0);
    }
  }

  // Adds that fragment's product with 8 tokens.
  template <class T>
  DEVICE void multiply(float (&acc)[4], int at, const uint32_t (&fragment)[4], const uint32_t (&x)[4]) const {
    if (at % 2 == 0) {
      mma_sparse<T, 0>(acc, fragment, x, metadata.at[at / 2]);
    } else {
      mma_sparse<T, 1>(acc, fragment, x, metadata.at[at / 2]);
    }
  }
};

// Both operands are int8, and Acc is int32_t; or both are fp8, and Acc is float.
template <class Acc>
struct byte_format : slab_format<FORM_W8A8_SLABS> {
  using acc_type = Acc;

  static DEVICE float widen_result(const linear_params &p, uint16_t bits) {
    return p.is_bf16 ? widen<bf16>(bits) : widen<f16>(bits);
  }
  static DEVICE uint32_t round_results(const linear_params &p, float low, float high) {
    return p.is_bf16 ? round_pair<bf16>(low, high) : round_pair<f16>(low, high);
  }
};

// fp8, with each step's sums moved from the tensor cores' narrow accumulators into fp32.
struct promoted_format : byte_format<float> {
  static constexpr bool PROMOTES = true;
};

// These names end those of the kernels.
namespace formats {
using f16 = wide_format<::f16, FORM_SLABS>;
using bf16 = wide_format<::bf16, FORM_SLABS>;
using w8_f16 = wide_format<::f16, FORM_W8_SLABS>;
using w8_bf16 = wide_format<::bf16, FORM_W8_SLABS>;
using w4_f16 = wide_format<::f16, FORM_W4_SLABS>;
using w4_bf16 = wide_format<::bf16, FORM_W4_SLABS>;
using w8a8_int8 = byte_format<int32_t>;
using w8a8_e4m3 = byte_format<float>;
using promoted_w8a8_e4m3 = promoted_format;
}  // namespace formats

template <class F>
DEVICE typename F::metadata load_metadata(shared_address slab, int thread) {
  return load_shared<typename F::metadata>(slab + F::VALUE_BYTES + 4 * F::METADATA_WORDS * thread);
}

// A warp's fragment for half of a slab's columns, from a quarter's core matrices.
DEVICE void load_fragment(uint32_t (&to)[4], shared_address quarter, int half) {
  int lane = thread_index() % WARP;
  ldmatrix(to,
           quarter + lane / 8 % 2 * ROW_GROUP_BYTES + (2 * half + lane / 16) * CORE_BYTES + lane % 8 * 16);
}

// Adds the product of half a slab's columns, for 16 rows and 8 tokens.
template <class F, int HALF>
DEVICE void warp_product(typename F::acc_type (&acc)[4], const uint32_t (&values)[4], const uint32_t (&x)[4],
                         const typename F::metadata &metadata) {
  if constexpr (F::ROUNDS_X) {
    mma_sparse_8_bit(acc, values, x, metadata.at[HALF]);
  } else {
    mma_sparse<typename F::number, HALF>(acc, values, x, metadata.at[0]);
  }
}
