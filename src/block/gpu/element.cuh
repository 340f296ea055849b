// Single elements of any number type, where T is f16, bf16 or float.
#pragma once

#include <cstring>
#include <type_traits>

#include "block/format/problems.h"
#include "core/dtype.h"
#include "cuda/ptx/all.cuh"

template <class T>
constexpr bool is_fp32 = std::is_same_v<T, float>;

template <class T>
using stored_as = std::conditional_t<is_fp32<T>, float, uint16_t>;

template <class T>
DEVICE stored_as<T> *address_in(const thin_tensor &stack, int batch, int plane, int row, int column) {
  return static_cast<stored_as<T> *>(stack.data) + offset_in(&stack, batch, plane, row, column);
}

template <class T>
DEVICE float to_float(stored_as<T> value) {
  if constexpr (!is_fp32<T>) return widen<T>(value);
  return value;
}

template <class T>
DEVICE stored_as<T> from_float(float value) {
  if constexpr (!is_fp32<T>) return uint16_t(round_pair<T>(value, 0));
  return stored_as<T>(value);
}

// Worker `worker` of `workers` blanks its share of the spare slots after a head's blocks.
template <class T>
DEVICE void blank_spare_slots(const layout_view &layout, const thin_tensor &out, int batch, int head,
                              int worker, int workers, int thread, int threads) {
  const spare_slots spare = layout_spare_slots(&layout, batch, head);
  KEEP_ROLLED for (int slot = spare.begin + worker; slot < spare.end; slot += workers) {
    KEEP_ROLLED for (int at = thread; at < layout.block * layout.block; at += threads) {
      store_global(address_in<T>(out, batch, slot, at / layout.block, at % layout.block),
                   from_float<T>(spare.blank));
    }
  }
}
