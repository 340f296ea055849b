// Block-sparse softmax. A GPU block takes a strip of rows, so that a warp reads one contiguous piece of a
// stored block, and the warps share out the line's entries. Each thread keeps its last runs in registers, so
// a short row is read once. The rest of a long one is read again, from the cache.
#include <cmath>

#include "block/element.cuh"
#include "cuda/device/activation.cuh"

template <class T>
struct softmax_strip {
  static constexpr int PER_PACKET = 16 / sizeof(stored_as<T>), PACKETS = SOFTMAX_RUN / PER_PACKET;
  using piece = packet<stored_as<T>, PER_PACKET>;
  using run = float[SOFTMAX_RUN];

  const softmax_problem &p;
  const int block = p.layout.block, strips = block * block / SOFTMAX_STRIP, lines = p.layout.lengths[BY_ROW];
  const int plane = block_index() / strips / lines, batch = plane / p.heads, head = plane % p.heads;
  const line_work line = layout_work(&p.layout, BY_ROW, batch, head, block_index() / strips % lines);
  const int warp = thread_index() / WARP, lane = thread_index() % WARP;
  const int place = block_index() % strips * SOFTMAX_STRIP + lane * SOFTMAX_RUN;
  const int row = place / block, column = place % block;

  // A row's slots are consecutive.
  const int first_slot = line.slot_base + int(line.entries - layout_entries(&p.layout, BY_ROW, batch));

  // Fills `to` with entries `first`, first + SOFTMAX_WARPS and so on, and with zeros past the last.
  template <int COUNT>
  DEVICE void load(run (&to)[COUNT], const thin_tensor &from, int first) const {
    piece pieces[COUNT][PACKETS] = {};
    const stored_as<T> *start = address_in<T>(from, batch, first_slot + first, row, column);
    if (p.is_aligned) {
      UNROLL for (int at = 0; at < COUNT * PACKETS; at++) {
        const auto *source =
            reinterpret_cast<const piece *>(start + at / PACKETS * SOFTMAX_WARPS * from.strides[1]);
        if (first + at / PACKETS * SOFTMAX_WARPS < line.count)
          pieces[at / PACKETS][at % PACKETS] = load_global(source + at % PACKETS);
      }
    }
    UNROLL for (int each = 0; each < COUNT; each++, start += SOFTMAX_WARPS * from.strides[1]) {
      UNROLL for (int at = 0; at < SOFTMAX_RUN; at++) to[each][at] =
          to_float<T>(pieces[each][at / PER_PACKET].at[at % PER_PACKET]);
      if (p.is_aligned || first + each * SOFTMAX_WARPS >= line.count) continue;
      UNROLL for (int at = 0; at < SOFTMAX_RUN; at++) to[each][at] =
          to_float<T>(load_global(start + at * from.strides[3]));
    }
  }

  DEVICE void store(const run &values, int entry) const {
    if (entry >= line.count) return;
    stored_as<T> *to = address_in<T>(p.out, batch, first_slot + entry, row, column);
    if (!p.is_aligned) {
      UNROLL for (int at = 0; at < SOFTMAX_RUN; at++)
          store_global(to + at * p.out.strides[3], from_float<T>(values[at]));
    } else if constexpr (is_fp32<T>) {
      UNROLL for (int at = 0; at < SOFTMAX_RUN; at += 4) store_global(
          reinterpret_cast<piece *>(to + at), {{values[at], values[at + 1], values[at + 2], values[at + 3]}});
    } else {
      packet<uint32_t, 4> pairs;
      UNROLL for (int at = 0; at < 4; at++) pairs.at[at] = round_pair<T>(values[2 * at], values[2 * at + 1]);
      store_global(reinterpret_cast<packet<uint32_t, 4> *>(to), pairs);
    }
  }

  // Combines a value over a row's threads, in a fixed order. Each use has its own `turn`, 0 or 1.
  template <class Combine>
  DEVICE float across_row(float value, int turn, Combine combine) const {
    for (int gap = 1; gap < block / SOFTMAX_RUN; gap *= 2) value = combine(value, shuffle(value, lane ^ gap));
    const shared_address cells = shared_base() + 4 * (turn * SOFTMAX_WARPS * WARP + lane);
    store_shared(cells + 4 * WARP * warp, value);
    sync_block();
    value = load_shared<float>(cells);
    UNROLL for (int other = 1; other < SOFTMAX_WARPS; other++) value =
        combine(value, load_shared<float>(cells + 4 * WARP * other));
    return value;
  }

  DEVICE void apply_mask(run &scores, const thin_tensor &mask, int first_column) const {
    int64_t offset = offset_in(&mask, batch, head, line.index * block + row, first_column);
    UNROLL for (int at = 0; at < SOFTMAX_RUN; at++, offset += mask.strides[3]) {
      if (mask.dtype == THIN_U8) {
        if (!load_global(static_cast<const uint8_t *>(mask.data) + offset)) scores[at] = -INFINITY;
      } else if (mask.dtype == THIN_F32) {
        scores[at] += load_global(static_cast<const float *>(mask.data) + offset);
      } else {
        uint16_t bits = load_global(static_cast<const uint16_t *>(mask.data) + offset);
        scores[at] += mask.dtype == THIN_F16 ? widen<f16>(bits) : widen<bf16>(bits);
      }
    }
  }

  template <bool MASKED, int COUNT>
  DEVICE void load_scores(run (&scores)[COUNT], int first) const {
    load(scores, p.in, first);
    UNROLL for (int each = 0; each < COUNT; each++) {
      const int entry = first + each * SOFTMAX_WARPS;
      int visible = entry < line.count ? SOFTMAX_RUN : 0;
      UNROLL for (float &score : scores[each]) score *= p.scale;
      if (visible && (MASKED || p.is_causal)) {
        const int first_column = load_global(&line.entries[entry].index) * block + column;
        KEEP_ROLLED for (int at = 0; MASKED && at < p.mask_count; at++)
            apply_mask(scores[each], p.masks[at], first_column);
        if (p.is_causal) visible = line.index * block + row + 1 - first_column;
      }
      if (visible >= SOFTMAX_RUN) continue;
      UNROLL for (int at = 0; at < SOFTMAX_RUN; at++) scores[each][at] =
          at < visible ? scores[each][at] : -INFINITY;
    }
  }

  // A row with nothing visible keeps LOWEST as its peak, and not -inf, whose difference from itself is NaN.
  template <bool MASKED>
  DEVICE void forward() const {
    constexpr int COUNT = MASKED ? 2 : 4, STRIDE = COUNT * SOFTMAX_WARPS;
    constexpr float LOWEST = -0x1.FFFFFEp127F;
    run scores[COUNT] = {};
    auto exponentiate = [&](float top) {
      float sum = 0;
      UNROLL for (run &one : scores) {
        UNROLL for (float &score : one) sum += score = fast_exp2((score - top) * LOG2_E);
      }
      return sum;
    };
    float peak = LOWEST, sum = 0;
    int first = warp;
    for (; first < line.count; first += STRIDE) {
      load_scores<MASKED>(scores, first);
      const float old_peak = peak;
      UNROLL for (run &one : scores) { UNROLL for (float score : one) peak = fmaxf(peak, score); }
      sum = sum * fast_exp2((old_peak - peak) * LOG2_E) + exponentiate(peak);
    }
    const float row_peak = across_row(peak, 0, [](float a, float b) { return fmaxf(a, b); });
    float factor = fast_exp2((peak - row_peak) * LOG2_E);
    sum = across_row(sum * factor, 1, [](float a, float b) { return a + b; });
    const float reciprocal = sum == 0 ? 0 : fast_reciprocal(sum);

    factor *= reciprocal;
    for (first -= STRIDE; first >= 0; factor = reciprocal) {
      UNROLL for (int each = 0; each < COUNT; each++) {
        UNROLL for (float &score : scores[each]) score *= factor;
        store(scores[each], first + each * SOFTMAX_WARPS);
      }
      if ((first -= STRIDE) < 0) break;
      load_scores<MASKED>(scores, first);
      exponentiate(row_peak);
    }
  }

  DEVICE void backward() const {
    constexpr int COUNT = 2, STRIDE = COUNT * SOFTMAX_WARPS;
    run y[COUNT] = {}, dy[COUNT] = {};
    float dot = 0;
    int first = warp;
    for (; first < line.count; first += STRIDE) {
      load(y, p.y, first), load(dy, p.in, first);
      UNROLL for (int at = 0; at < COUNT * SOFTMAX_RUN; at++) dot +=
          y[at % COUNT][at / COUNT] * dy[at % COUNT][at / COUNT];
    }
    dot = across_row(dot, 0, [](float a, float b) { return a + b; });
    for (first -= STRIDE; first >= 0;) {
      UNROLL for (int each = 0; each < COUNT; each++) {
        UNROLL for (int at = 0; at < SOFTMAX_RUN; at++) y[each][at] *= p.scale * (dy[each][at] - dot);
        store(y[each], first + each * SOFTMAX_WARPS);
      }
      if ((first -= STRIDE) >= 0) load(y, p.y, first), load(dy, p.in, first);
    }
  }

  DEVICE void blank_spares() const {
    blank_spare_slots<T>(p.layout, p.out, batch, head, block_index() % (strips * lines), strips * lines,
                         thread_index(), SOFTMAX_WARPS * WARP);
  }
};

#define SOFTMAX_KERNEL(name, T, pass)                     \
  KERNEL(name, softmax_problem, SOFTMAX_WARPS *WARP, 4) { \
    const softmax_strip<T> strip = {params};              \
    strip.pass();                                         \
    strip.blank_spares();                                 \
  }
#define ALL_PASSES(suffix, T)                                          \
  SOFTMAX_KERNEL(sm80_block_softmax_##suffix, T, forward<false>)       \
  SOFTMAX_KERNEL(sm80_block_softmax_masked_##suffix, T, forward<true>) \
  SOFTMAX_KERNEL(sm80_block_softmax_backward_##suffix, T, backward)
ALL_PASSES(f16, f16)
ALL_PASSES(bf16, bf16)
ALL_PASSES(f32, float)
