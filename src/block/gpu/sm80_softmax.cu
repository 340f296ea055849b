// Block-sparse softmax. A thread block takes a group of rows of one line, so that a warp reads one contiguous
// piece of a stored block. The warps take the line's kept blocks in turn:
//
//     a group of rows   | warp 0 | warp 1 | ... | warp 0 | ...     a lane has SOFTMAX_RUN elements of each
//
// Each thread keeps its last runs in registers, so a short row is read once. The rest of a long one is read
// again, from the cache. Shared memory is [2][warps][32] floats, through which a row's maximum and sum are
// reduced.
#include <cmath>

#include "block/gpu/element.cuh"
#include "cuda/parts/activation.cuh"

// SOFTMAX_RUN neighbours of a row, as they are stored.
template <class Element>
struct stored_run {
  static constexpr int WORDS = SOFTMAX_RUN * sizeof(Element) / 4, WIDE = WORDS < 4 ? WORDS : 4;
  using piece = packet<uint32_t, WIDE>;
  piece pieces[WORDS / WIDE] = {};

  DEVICE uint32_t &word(int at) { return pieces[at / WIDE].at[at % WIDE]; }
  DEVICE uint32_t bits(int at) const {
    const int place = at * int(sizeof(Element));
    return pieces[place / 4 / WIDE].at[place / 4 % WIDE] >> place % 4 * 8 & ~0U >> (32 - 8 * sizeof(Element));
  }

  DEVICE void load(const void *data, int64_t offset, int64_t stride, bool is_aligned) {
    const Element *from = static_cast<const Element *>(data) + offset;
    if (is_aligned) {
      UNROLL for (int at = 0; at < WORDS / WIDE; at++) {
        pieces[at] = load_global(reinterpret_cast<const piece *>(from) + at);
      }
      return;
    }
    UNROLL for (int at = 0; at < SOFTMAX_RUN; at++, from += stride) {
      word(at * sizeof(Element) / 4) |= uint32_t(load_global(from)) << at * sizeof(Element) % 4 * 8;
    }
  }

  DEVICE void store(void *data, int64_t offset, int64_t stride, bool is_aligned) const {
    Element *to = static_cast<Element *>(data) + offset;
    if (is_aligned) {
      UNROLL for (int at = 0; at < WORDS / WIDE; at++)
          store_global(reinterpret_cast<piece *>(to) + at, pieces[at]);
      return;
    }
    UNROLL for (int at = 0; at < SOFTMAX_RUN; at++, to += stride) store_global(to, Element(bits(at)));
  }
};

using float_run = float[SOFTMAX_RUN];

template <class T>
struct number_run : stored_run<std::conditional_t<is_fp32<T>, uint32_t, uint16_t>> {
  DEVICE float operator[](int at) const {
    if constexpr (is_fp32<T>) {
      return bits_to_float(this->bits(at));
    } else {
      return widen<T>(uint16_t(this->bits(at)));
    }
  }

  DEVICE void set(const float_run &values) {
    UNROLL for (int at = 0; at < this->WORDS; at++) {
      if constexpr (is_fp32<T>) {
        memcpy(&this->word(at), &values[at], sizeof(float));
      } else {
        this->word(at) = round_pair<T>(values[2 * at], values[2 * at + 1]);
      }
    }
  }
};

template <class Run, class Apply>
DEVICE void apply_run(const thin_tensor &mask, int64_t offset, bool is_aligned, Apply apply) {
  Run run;
  run.load(mask.data, offset, mask.strides[3], is_aligned);
  UNROLL for (int at = 0; at < SOFTMAX_RUN; at++) apply(run, at);
}

DEVICE void apply_mask(float_run &scores, const thin_tensor &mask, int64_t offset, bool is_aligned) {
  auto add = [&](const auto &run, int at) { scores[at] += run[at]; };
  auto hide = [&](const auto &run, int at) { scores[at] = run.bits(at) ? scores[at] : -INFINITY; };
  switch (mask.dtype) {
    case THIN_F32: return apply_run<number_run<float>>(mask, offset, is_aligned, add);
    case THIN_F16: return apply_run<number_run<f16>>(mask, offset, is_aligned, add);
    case THIN_BF16: return apply_run<number_run<bf16>>(mask, offset, is_aligned, add);
    default: return apply_run<stored_run<uint8_t>>(mask, offset, is_aligned, hide);
  }
}

// Only a GENERAL kernel takes masks, and tensors that are not aligned.
template <class T, bool GENERAL>
struct softmax_kernel {
  const softmax_problem &p;
  const int block = p.layout.block, row_groups = block * block / SOFTMAX_GROUP_ELEMENTS,
            lines = p.layout.lengths[BY_ROW];
  const int plane = block_index() / row_groups / lines, batch = plane / p.heads, head = plane % p.heads;
  const line_work line = layout_work(&p.layout, BY_ROW, batch, head, block_index() / row_groups % lines);
  const int first_slot = first_slot_of(&p.layout, batch, &line);
  const int warps = block_threads() / WARP, warp = thread_index() / WARP, lane = thread_index() % WARP;
  const int place = block_index() % row_groups * SOFTMAX_GROUP_ELEMENTS + lane * SOFTMAX_RUN;
  const int row = place / block, column = place % block;
  const bool is_aligned = !GENERAL || p.is_aligned;

  DEVICE int64_t offset_of(const thin_tensor &packed, int entry) const {
    return offset_in(&packed, batch, first_slot, row, column) + entry * packed.strides[1];
  }

  // Fills `to` with entries `first`, first + warps and so on, and with zeros past the last.
  template <int COUNT>
  DEVICE void load(number_run<T> (&to)[COUNT], const thin_tensor &from, int first) const {
    UNROLL for (int each = 0; each < COUNT; each++, first += warps) {
      to[each] = {};
      if (first < line.count) to[each].load(from.data, offset_of(from, first), from.strides[3], is_aligned);
    }
  }

  DEVICE void store(const float_run &values, int entry) const {
    number_run<T> run;
    run.set(values);
    if (entry < line.count) run.store(p.out.data, offset_of(p.out, entry), p.out.strides[3], is_aligned);
  }

  // Combines a value over a row's threads, in a fixed order. Each use has its own `turn`, 0 or 1.
  template <class Combine>
  DEVICE float across_row(float value, int turn, Combine combine) const {
    KEEP_ROLLED for (int gap = 1; gap < block / SOFTMAX_RUN; gap *= 2) {
      value = combine(value, shuffle(value, lane ^ gap));
    }
    const shared_address cells = shared_base() + 4 * (turn * warps * WARP + lane);
    store_shared(cells + 4 * WARP * warp, value);
    sync_block();
    value = load_shared<float>(cells);
    for (int other = 1; other < warps; other++)
      value = combine(value, load_shared<float>(cells + 4 * WARP * other));
    return value;
  }

  template <int COUNT>
  DEVICE void load_scores(float_run (&scores)[COUNT], int first) const {
    number_run<T> runs[COUNT];
    load(runs, p.in, first);
    UNROLL for (int each = 0; each < COUNT; each++, first += warps) {
      int visible = first < line.count ? SOFTMAX_RUN : 0;
      UNROLL for (int at = 0; at < SOFTMAX_RUN; at++) scores[each][at] = p.scale * runs[each][at];
      if (visible && (GENERAL || p.is_causal)) {
        const int i = line.index * block + row, j = load_global(&line.entries[first].index) * block + column;
        KEEP_ROLLED for (int at = 0; GENERAL && at < p.mask_count; at++) {
          apply_mask(scores[each], p.masks[at], offset_in(&p.masks[at], batch, head, i, j),
                     p.mask_is_aligned[at]);
        }
        if (p.is_causal) visible = i + 1 - j;
      }
      if (visible >= SOFTMAX_RUN) continue;
      UNROLL for (int at = 0; at < SOFTMAX_RUN; at++) scores[each][at] =
          at < visible ? scores[each][at] : -INFINITY;
    }
  }

  // A row with nothing visible keeps LOWEST as its peak, and not -inf, whose difference from itself is NaN.
  DEVICE void forward() const {
    constexpr int COUNT = GENERAL ? SOFTMAX_KEPT / 2 : SOFTMAX_KEPT;
    constexpr float LOWEST = -0x1.FFFFFEp127F;
    const int stride = COUNT * warps;
    float_run scores[COUNT] = {};
    auto exponentiate = [&](float top) {
      float sum = 0;
      UNROLL for (float_run &run : scores) {
        UNROLL for (float &score : run) sum += score = fast_exp2((score - top) * LOG2_E);
      }
      return sum;
    };
    float peak = LOWEST, sum = 0;
    int first = warp;
    KEEP_ROLLED for (; first < line.count; first += stride) {
      load_scores(scores, first);
      const float old_peak = peak;
      UNROLL for (float_run &run : scores) { UNROLL for (float score : run) peak = fmaxf(peak, score); }
      sum = sum * fast_exp2((old_peak - peak) * LOG2_E) + exponentiate(peak);
    }
    const float row_peak = across_row(peak, 0, [](float a, float b) { return fmaxf(a, b); });
    float factor = fast_exp2((peak - row_peak) * LOG2_E);
    sum = across_row(sum * factor, 1, [](float a, float b) { return a + b; });
    const float reciprocal = sum == 0 ? 0 : fast_reciprocal(sum);

    factor *= reciprocal;
    KEEP_ROLLED for (first -= stride; first >= 0; factor = reciprocal) {
      UNROLL for (int each = 0; each < COUNT; each++) {
        UNROLL for (float &score : scores[each]) score *= factor;
        store(scores[each], first + each * warps);
      }
      if ((first -= stride) < 0) break;
      load_scores(scores, first);
      exponentiate(row_peak);
    }
  }

  DEVICE void backward() const {
    constexpr int COUNT = GENERAL ? 1 : is_fp32<T> ? SOFTMAX_KEPT / 2 : SOFTMAX_KEPT;
    const int stride = COUNT * warps;
    number_run<T> y[COUNT], dy[COUNT];
    float dot = 0;
    int first = warp;
    KEEP_ROLLED for (; first < line.count; first += stride) {
      load(y, p.y, first), load(dy, p.in, first);
      UNROLL for (int at = 0; at < COUNT * SOFTMAX_RUN; at++) {
        dot += y[at / SOFTMAX_RUN][at % SOFTMAX_RUN] * dy[at / SOFTMAX_RUN][at % SOFTMAX_RUN];
      }
    }
    dot = across_row(dot, 0, [](float a, float b) { return a + b; });
    KEEP_ROLLED for (first -= stride; first >= 0;) {
      UNROLL for (int each = 0; each < COUNT; each++) {
        float_run dx;
        UNROLL for (int at = 0; at < SOFTMAX_RUN; at++) dx[at] = p.scale * y[each][at] * (dy[each][at] - dot);
        store(dx, first + each * warps);
      }
      if ((first -= stride) >= 0) load(y, p.y, first), load(dy, p.in, first);
    }
  }

  DEVICE void blank_spares() const {
    blank_spare_slots<T>(p.layout, p.out, batch, head, block_index() % (row_groups * lines),
                         row_groups * lines, thread_index(), block_threads());
  }
};

#define SOFTMAX_KERNEL(name, T, general, pass, residents)               \
  KERNEL(name, softmax_problem, SOFTMAX_MAX_WARPS *WARP, (residents)) { \
    const softmax_kernel<T, general> row_group = {params};              \
    row_group.blank_spares();                                           \
    row_group.pass();                                                   \
  }
#define ALL_PASSES(suffix, T)                                                        \
  SOFTMAX_KERNEL(sm80_block_softmax_##suffix, T, false, forward, is_fp32<T> ? 1 : 2) \
  SOFTMAX_KERNEL(sm80_block_softmax_general_##suffix, T, true, forward, 1)           \
  SOFTMAX_KERNEL(sm80_block_softmax_backward_##suffix, T, false, backward, 2)        \
  SOFTMAX_KERNEL(sm80_block_softmax_backward_general_##suffix, T, true, backward, 1)
ALL_PASSES(f16, f16)
ALL_PASSES(bf16, bf16)
ALL_PASSES(f32, float)
