// One token on Hopper: a whole MLP, or a sum of rows, in a single pass over memory.
//
// There is one block to an SM, and blocks take the list's entries in turn. A loader warp has the copy engine
// fetch each neuron's rows whole, into a ring. Consumer threads keep their columns of x and of the sum in
// registers. So a neuron's down row is on its way before its activation is known, and memory never waits.
// Each block leaves its sum in the workspace, and a second, short kernel adds those up in a fixed order.
#include "cuda/device/ptx/vote.cuh"
#include "cuda/device/ring.cuh"
#include "gather/elements.cuh"
#include "gather/ranking.h"
#include "gather/rows_params.h"

DEVICE float warp_sum(float value) {
  UNROLL for (int flip = WARP / 2; flip > 0; flip /= 2) value += shuffle(value, thread_index() ^ flip);
  return value;
}

template <class T, bool IS_MLP>
struct rows_kernel {
  using bits = bits_of<T>;
  static constexpr int ELEMENTS = PIECE_ELEMENTS<T>;
  using own_columns = float[ROWS_PIECES][ELEMENTS];

  // What one lane knows of one entry of the list.
  struct entry {
    raw_integer neuron;
    bits scale;
  };

  const rows_params &p;
  const int lane = thread_index() % WARP, consumers = block_threads() - WARP;
  const int share = block_index() % p.shares, first_column = block_index() / p.shares * p.tile_columns;
  const int row_bytes = int(smaller(p.tile_columns, p.hidden - first_column)) * sizeof(bits);
  const int matrices = IS_MLP ? p.matrices : 1;
  ring stages = {shared_base(), p.stages};
  int parity = 0;  // of the neuron: the warps' dot products alternate between two places

  DEVICE shared_address row_in_stage(int matrix) const {
    return shared_base() + ROWS_SCRATCH_BYTES + (stages.stage * matrices + matrix) * row_bytes;
  }

  DEVICE shared_address dots_of(int warp) const {
    return shared_base() + 16 * ROWS_MOST_STAGES + 8 * (parity * WARP + warp);
  }

  DEVICE int offset_of(int held) const { return (held * consumers + thread_index()) * PIECE_BYTES; }

  DEVICE entry load(int at) const {
    bool exists = at < p.list.length;
    return {load_entry(p.list, at, exists),
            !IS_MLP && exists ? load_global((const bits *)p.x.data + at * p.x.stride) : bits(0)};
  }

  // Every warp walks the block's entries for itself, 32 at a time, so the loader need tell the others
  // nothing. `prepare` sees each lane's own neuron, and `visit` each lane whose rows are needed. Returns
  // whether an index or the count was out of range.
  template <class Prepare, class Visit>
  DEVICE bool walk(Prepare prepare, Visit visit) {
    const int stride = WARP * p.shares, own = lane * p.shares;
    entry next = load(share + own);
    const int count = load_count(p.list);
    bool poisoned = count == OUT_OF_RANGE;
    KEEP_ROLLED for (int first = share; first < count; first += stride) {
      const int neuron = next.neuron.below(p.list.neurons);
      const float scale = p.masks_x ? masked(to_float<T>(next.scale), p.threshold) : to_float<T>(next.scale);
      next = load(first + stride + own);
      const bool in_use = first + own < count, is_bad = in_use && neuron == OUT_OF_RANGE;
      const bool needed = in_use && !is_bad && !(p.masks_x && scale == 0);
      poisoned |= is_bad;
      if (needed) prepare(neuron, scale);
      KEEP_ROLLED for (uint32_t lanes = lanes_where(needed); lanes; lanes &= lanes - 1) {
        visit(lowest_lane(lanes));
        stages.advance();
      }
    }
    return lanes_where(poisoned) != 0;
  }

  DEVICE void load_rows() {
    int own_neuron = 0;
    walk([&](int neuron, float) { own_neuron = neuron; },
         [&](int from_lane) {
           const int neuron = shuffle(own_neuron, from_lane);
           if (!elect_one()) return;
           stages.claim(matrices * row_bytes);
           UNROLL for (int matrix = 0; matrix < 3; matrix++) {
             if (matrix >= matrices) break;
             bulk_load(row_in_stage(matrix), address_of<T>(p.weights[matrix], neuron) + first_column,
                       row_bytes, stages.full(stages.stage));
           }
         });
  }

  DEVICE piece piece_of(int matrix, int held) const {
    return offset_of(held) < row_bytes ? load_shared<piece>(row_in_stage(matrix) + offset_of(held)) : piece{};
  }

  DEVICE float dot(int matrix, const piece (&x)[ROWS_PIECES]) const {
    float sum = 0;
    UNROLL for (int held = 0; held < ROWS_PIECES; held++) {
      const piece weights = piece_of(matrix, held);
      UNROLL for (int at = 0; at < ELEMENTS; at++) sum +=
          element_of<T>(weights, at) * element_of<T>(x[held], at);
    }
    return sum;
  }

  // The neuron's activation, times its up projection if it is gated. Every consumer gets the same bits.
  DEVICE float hidden_value(const piece (&x)[ROWS_PIECES], float first_bias, float second_bias) {
    using pair = packet<float, 2>;
    const bool gated = matrices == 3;
    pair dots = {{dot(0, x), dot(1, x)}};  // with no branch, so that the two overlap
    UNROLL for (float &sum : dots.at) sum = warp_sum(sum);
    if (lane == 0) store_shared(dots_of(thread_index() / WARP), dots);
    sync_threads(1, consumers);
    dots = lane < consumers / WARP ? load_shared<pair>(dots_of(lane)) : pair{};
    parity ^= 1;
    const float first = warp_sum(dots.at[0]) + first_bias, second = warp_sum(dots.at[1]) + second_bias;
    return to_float<T>(to_bits<T>(activated(first, p.activation) * (gated ? second : 1)));
  }

  DEVICE void consume_rows() {
    piece x[ROWS_PIECES] = {};
    UNROLL for (int held = 0; held < ROWS_PIECES; held++) {
      if (IS_MLP && offset_of(held) < row_bytes)
        x[held] = load_global((const piece *)p.x.data + offset_of(held) / PIECE_BYTES);
    }
    own_columns sums = {};
    float own[2] = {};  // this lane's entry's biases, or its scale
    auto prepare = [&](int neuron, float scale) {
      own[0] = IS_MLP ? load_bias<T>(p.biases[0], neuron) : scale;
      if (IS_MLP) own[1] = load_bias<T>(p.biases[1], neuron);
    };
    const bool poisoned = walk(prepare, [&](int from_lane) {
      float scale = shuffle(own[0], from_lane);
      stages.wait_until_full();
      if constexpr (IS_MLP) scale = hidden_value(x, scale, shuffle(own[1], from_lane));
      UNROLL for (int held = 0; held < ROWS_PIECES; held++) {
        const piece weights = piece_of(matrices - 1, held);
        UNROLL for (int at = 0; at < ELEMENTS; at++) sums[held][at] += scale * element_of<T>(weights, at);
      }
      sync_warp();
      if (lane == 0) barrier_arrive(stages.empty(stages.stage));
    });
    store_sums(sums, poisoned);
  }

  DEVICE void store_sums(const own_columns &sums, bool poisoned) const {
    float *row = p.partials + int64_t(share) * p.hidden + first_column;
    UNROLL for (int held = 0; held < ROWS_PIECES; held++) {
      if (offset_of(held) >= row_bytes) break;
      UNROLL for (int first = 0; first < ELEMENTS; first += 4) {
        four_floats four;
        UNROLL for (int at = 0; at < 4; at++) four.at[at] =
            poisoned ? not_a_number() : sums[held][first + at];
        store_global((four_floats *)(row + offset_of(held) / sizeof(bits) + first), four);
      }
    }
  }

  DEVICE void run() {
    if (p.knob == 0) allow_next_kernel();
    if (thread_index() == 0) stages.init(1, consumers / WARP);
    sync_block();
    wait_for_previous_kernel();
    if (p.knob == 1) allow_next_kernel();
    if (thread_index() < consumers) return consume_rows();
    load_rows();
  }
};

// Eight lanes cover a block's columns, and the block's 32 groups of eight share out the partial sums.
template <class T>
DEVICE void add_partials(const total_params &p) {
  constexpr int LANES = TOTAL_COLUMNS / 4, GROUPS = TOTAL_THREADS / LANES, DEPTH = 5;
  const int first_column = block_index() * TOTAL_COLUMNS, within = thread_index() % LANES * 4;
  allow_next_kernel();
  wait_for_previous_kernel();
  const int column = first_column + thread_index();
  const bool stores = thread_index() < TOTAL_COLUMNS && column < p.hidden;
  float total = stores ? load_bias<T>(p.bias, column) : 0;
  four_floats sums = {};
  for (int first = thread_index() / LANES; first < p.shares; first += DEPTH * GROUPS) {
    four_floats parts[DEPTH] = {};
    UNROLL for (int at = 0; at < DEPTH; at++) {
      const int64_t share = first + at * GROUPS;
      if (share >= p.shares || first_column + within >= p.hidden) continue;
      parts[at] = load_global((const four_floats *)(p.partials + share * p.hidden + first_column + within));
    }
    UNROLL for (const four_floats &part : parts) accumulate(sums, part);
  }
  UNROLL for (float &sum : sums.at) {
    UNROLL for (int flip = LANES; flip < WARP; flip *= 2) sum += shuffle(sum, thread_index() ^ flip);
  }
  auto cell = [](int warp, int at) { return shared_base() + 4 * (warp * TOTAL_COLUMNS + at); };
  if (thread_index() % WARP < LANES) store_shared(cell(thread_index() / WARP, within), sums);
  sync_block();
  if (!stores) return;
  UNROLL for (int warp = 0; warp < TOTAL_THREADS / WARP; warp++) total +=
      load_shared<float>(cell(warp, thread_index()));
  store_global((bits_of<T> *)p.y.data + column * p.y.stride, to_bits<T>(activated(total, p.activation)));
}

#define ROWS_KERNELS(T, threads)                                                                  \
  KERNEL(sm90_rows_mlp_##T, rows_params, threads, 1) { rows_kernel<T, true>{params}.run(); }      \
  KERNEL(sm90_rows_combine_##T, rows_params, threads, 1) { rows_kernel<T, false>{params}.run(); } \
  KERNEL(sm90_rows_total_##T, total_params, TOTAL_THREADS, 1) { add_partials<T>(params); }

TYPES_ALL(ROWS_KERNELS, ROWS_MOST_CONSUMERS + WARP)
