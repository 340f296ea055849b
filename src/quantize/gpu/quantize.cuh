// Rounding a matrix to 8 bits. A block takes a row, finds its largest magnitude, and then rounds it. A thread
// moves pieces of eight columns. Its first few stay in registers between the passes, and the rest are read
// again.
#pragma once

#include "cuda/ptx/all.cuh"
#include "quantize/problem.h"

template <bool ON_HOPPER>
struct quantize_kernel {
  static constexpr int HELD = 4, BATCH = HELD * QUANTIZE_THREADS, WARPS = QUANTIZE_THREADS / WARP;
  using piece = packet<uint32_t, 4>;

  const quantize_problem &p;
  const int64_t from = block_index() * p.matrix.strides[0], to = block_index() * p.values.strides[0];
  const int columns = int(p.matrix.shape[1]), padded_columns = int(p.values.shape[1]);

  // Takes each thread's largest magnitude_bits.
  DEVICE row_scaling agree_on_scaling(uint32_t largest) const {
    UNROLL for (int distance = 1; distance < WARP; distance *= 2) {
      largest = most(largest, shuffle(largest, thread_index() % WARP ^ distance));
    }
    if (thread_index() % WARP == 0) store_shared(shared_base() + thread_index() / WARP * 4, largest);
    sync_block();
    UNROLL for (int warp = 0; warp < WARPS; warp++) {
      largest = most(largest, load_shared<uint32_t>(shared_base() + 4 * warp));
    }
    row_scaling scaling = scaling_for(largest, p.values.dtype);
    if (thread_index() == 0)
      store_global((float *)p.scale.data + block_index() * p.scale.strides[0], scaling.scale);
    return scaling;
  }

  static DEVICE uint32_t most(uint32_t a, uint32_t b) { return a > b ? a : b; }

  // ---- Any type and strides, an element at a time ----

  DEVICE float element(int column) const {
    if (column >= columns) return 0;
    int64_t at = from + column * p.matrix.strides[1];
    if (p.matrix.dtype == THIN_F32) return load_global((const float *)p.matrix.data + at);
    uint16_t bits = load_global((const uint16_t *)p.matrix.data + at);
    return p.matrix.dtype == THIN_BF16 ? widen<bf16>(bits) : widen<f16>(bits);
  }

  template <class Byte>
  DEVICE void store_each(Byte byte) const {
    KEEP_ROLLED for (int column = thread_index(); column < padded_columns; column += QUANTIZE_THREADS) {
      store_global((uint8_t *)p.values.data + to + column * p.values.strides[1], uint8_t(byte(column)));
    }
  }

  DEVICE void round_elements() const {
    uint32_t largest = 0;
    for (int column = thread_index(); column < columns; column += QUANTIZE_THREADS) {
      largest = most(largest, magnitude_bits(element(column)));
    }
    row_scaling scaling = agree_on_scaling(largest);
    store_each([&](int column) {
      return float_to_byte(scaled_for_rounding(element(column), scaling), p.values.dtype);
    });
  }

  DEVICE void copy_elements() const {
    store_each([&](int column) {
      return column < columns
                 ? load_global((const uint8_t *)p.matrix.data + from + column * p.matrix.strides[1])
                 : 0;
    });
  }

  // ---- Aligned 16-bit rows ----

  DEVICE void load_batch(piece (&batch)[HELD], int first) const {
    UNROLL for (int at = 0; at < HELD; at++) {
      int index = first + at * QUANTIZE_THREADS;
      batch[at] = index < columns / 8
                      ? load_global((const piece *)((const uint16_t *)p.matrix.data + from) + index)
                      : piece{};
    }
  }

  // In the high half of the result.
  static DEVICE uint32_t largest_in(const piece (&batch)[HELD], uint32_t largest) {
    UNROLL for (int at = 0; at < 4 * HELD; at++) {
      uint32_t pair = batch[at / 4].at[at % 4] & 0x7FFF7FFF;
      largest = most(largest, most(pair, pair << 16));
    }
    return largest;
  }

  template <class T>
  DEVICE uint32_t round_four(uint32_t low, uint32_t high, float inverse) const {
    float values[4] = {widen<T>(uint16_t(low)), widen<T>(uint16_t(low >> 16)), widen<T>(uint16_t(high)),
                       widen<T>(uint16_t(high >> 16))};
    UNROLL for (float &value : values) value *= inverse;
    if constexpr (ON_HOPPER) {
      if (p.values.dtype == THIN_F8_E4M3) return round_to_e4m3(values);
    }
    return round_to_int8(values);
  }

  template <class T>
  DEVICE void round_pieces() const {
    piece batch[HELD];
    uint32_t largest = 0;
    // Backwards, so that the batch which is still in registers is the first.
    KEEP_ROLLED for (int first = (padded_columns / 8 - 1) / BATCH * BATCH; first >= 0; first -= BATCH) {
      load_batch(batch, first + thread_index());
      largest = largest_in(batch, largest);
    }
    const float inverse = agree_on_scaling(magnitude_bits(widen<T>(uint16_t(largest >> 16)))).inverse;
    KEEP_ROLLED for (int first = thread_index(); first < padded_columns / 8; first += BATCH) {
      if (first >= BATCH) load_batch(batch, first);
      UNROLL for (int at = 0; at < HELD; at++) {
        int index = first + at * QUANTIZE_THREADS;
        if (index >= padded_columns / 8) break;
        const uint32_t *words = batch[at].at;
        packet<uint32_t, 2> bytes = {};
        if (inverse != 0)
          bytes = {{round_four<T>(words[0], words[1], inverse), round_four<T>(words[2], words[3], inverse)}};
        store_global((packet<uint32_t, 2> *)((uint8_t *)p.values.data + to) + index, bytes);
      }
    }
  }

  DEVICE void run() const {
    if constexpr (ON_HOPPER) {
      allow_next_kernel();
      wait_for_previous_kernel();
    }
    if (p.matrix.dtype == p.values.dtype) return copy_elements();
    if (!p.is_aligned || (!ON_HOPPER && p.values.dtype != THIN_I8)) return round_elements();
    p.matrix.dtype == THIN_BF16 ? round_pieces<bf16>() : round_pieces<f16>();
  }
};
