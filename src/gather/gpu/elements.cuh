// Reading operands of any of the three number types, and the list of neurons.
#pragma once

#include <type_traits>

#include "cuda/parts/activation.cuh"
#include "gather/gpu/params.h"

struct f32 {};

enum class method { fma, mma, tiled, strided };

template <class T>
using bits_of = std::conditional_t<std::is_same_v<T, f32>, uint32_t, uint16_t>;

using piece = packet<uint32_t, PIECE_BYTES / 4>;

template <class T>
constexpr int PIECE_ELEMENTS = PIECE_BYTES / sizeof(bits_of<T>);

template <class T>
DEVICE float to_float(bits_of<T> bits) {
  if constexpr (sizeof bits == 2) return widen<T>(bits);
  return __builtin_bit_cast(float, uint32_t(bits));
}

template <class T>
DEVICE bits_of<T> to_bits(float value) {
  if constexpr (sizeof(bits_of<T>) == 2) return uint16_t(round_pair<T>(value, 0));
  return bits_of<T>(__builtin_bit_cast(uint32_t, value));
}

using four_floats = packet<float, 4>;

DEVICE float not_a_number() { return to_float<f32>(0x7FC00000); }

template <class T>
DEVICE float element_of(const piece &from, int at) {
  constexpr int PER_WORD = PIECE_ELEMENTS<T> / 4;
  return to_float<T>(bits_of<T>(from.at[at / PER_WORD] >> at % PER_WORD * 16));
}

template <class T>
DEVICE bits_of<T> *address_of(const matrix_params &matrix, int row, int column = 0) {
  return (bits_of<T> *)matrix.data + row * matrix.row_stride + column * matrix.column_stride;
}

// The piece of a row that starts at `column`, an element at a time. Zeros follow the row's end.
template <class T>
DEVICE piece load_strided(const bits_of<T> *row, int64_t stride, int column, int columns) {
  constexpr int PER_WORD = PIECE_ELEMENTS<T> / 4;
  piece loaded = {};
  UNROLL for (int at = 0; at < PIECE_ELEMENTS<T>; at++) {
    uint32_t bits = column + at < columns ? load_global(row + (column + at) * stride) : 0;
    loaded.at[at / PER_WORD] |= bits << at % PER_WORD * 16;
  }
  return loaded;
}

template <class T>
DEVICE float load_bias(const vector_params &bias, int at) {
  return bias.data ? to_float<T>(load_global((const bits_of<T> *)bias.data + at * bias.stride)) : 0;
}

DEVICE float activated(float value, thin_activation activation) {
  float values[] = {value};
  activate(values, activation);
  return values[0];
}

// The host cannot check a list that lives on the device, so nothing read from it is trusted.
constexpr int OUT_OF_RANGE = -1;

// An int32 or int64, read as words with no branch, so that a thread can have many in flight.
struct raw_integer {
  uint32_t low, high;

  DEVICE int below(int limit) const { return high == 0 && low < uint32_t(limit) ? int(low) : OUT_OF_RANGE; }
};

template <bool EARLY>
DEVICE raw_integer load_integer(const void *data, int64_t at, bool wide, bool exists, uint32_t otherwise) {
  const uint32_t *words = (const uint32_t *)data + (exists ? at * (wide ? 2 : 1) : 0);
  auto load = [](const uint32_t *from) { return EARLY ? load_early(from) : load_global(from); };
  return {exists ? load(words) : otherwise, exists && wide ? load(words + 1) : 0};
}

template <bool EARLY = false>
DEVICE int load_count(const list_params &list) {
  return load_integer<EARLY>(list.count, 0, list.wide_count, list.count, list.length).below(list.length + 1);
}

// Without indices an entry is its own neuron. One that is not `wanted` is out of range.
template <bool EARLY = false>
DEVICE raw_integer load_entry(const list_params &list, int entry, bool wanted) {
  return load_integer<EARLY>(list.indices.data, entry * list.indices.stride, list.wide_indices,
                             wanted && list.indices.data, wanted ? entry : OUT_OF_RANGE);
}
