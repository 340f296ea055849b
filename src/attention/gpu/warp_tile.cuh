// What a warp does to its 16 rows of scores between two products, whether those are mma or wgmma: masking,
// the online softmax and its gradient.
//
// A warp tile is laid out as accumulators are. In lane 4g + t, values[4j + 2h + e] is:
//
//     row g + 8h, column 8j + 2t + e
#pragma once

#include <float.h>
#include <math.h>

#include "attention/gpu/params.h"
#include "cuda/ptx/all.cuh"

struct warp_tile {
  int batch, head, first;  // `first` is its first token
  float blank;             // of its line

  static DEVICE int lane() { return thread_index() % WARP; }
  DEVICE int token(int half) const { return first + lane() / 4 + 8 * half; }
};

// Over each run of LANES lanes.
template <int LANES>
DEVICE float sum_of_lanes(float value) {
  UNROLL for (int distance = 1; distance < LANES; distance *= 2) value +=
      shuffle(value, warp_tile::lane() ^ distance);
  return value;
}

DEVICE bool key_is_padding(const attention_problem &p, int batch, int key) {
  const thin_tensor &mask = p.key_mask;
  return key >= p.lengths[BY_COLUMN] ||
         !load_global((const uint8_t *)mask.data + batch * mask.strides[0] + key * mask.strides[1]);
}

// Sets the scores of the keys that a warp tile of queries cannot see to -infinity. Whole blocks pay one test.
template <class Rows, int COUNT>
DEVICE void mask_keys(const attention_problem &p, const Rows &queries, int first_key,
                      float (&scores)[COUNT]) {
  constexpr int KEYS = 2 * COUNT, WORDS = (KEYS + 31) / 32;
  bool is_partial = first_key + KEYS - 1 > last_key_seen(&p, queries.first);
  if (!is_partial && !p.key_mask.data) return;
  uint32_t padding[WORDS] = {};
  if (p.key_mask.data) {
    bool mine[WORDS];
    UNROLL for (int at = 0; at < WORDS; at++) mine[at] =
        key_is_padding(p, queries.batch, first_key + (32 * at + warp_tile::lane()) % KEYS);
    UNROLL for (int at = 0; at < WORDS; at++) is_partial |= (padding[at] = warp_ballot(mine[at])) != 0;
    if (!is_partial) return;
  }
  UNROLL for (int half = 0; half < 2; half++) {
    UNROLL for (int word = 0; word < WORDS; word++) {
      const int seen = last_key_seen(&p, queries.token(half)) + 1 - first_key - 32 * word;
      const uint32_t hidden = (padding[word] | (seen <= 0    ? ~0U
                                                : seen >= 32 ? 0
                                                             : ~0U << seen)) >>
                              warp_tile::lane() % 4 * 2;
      UNROLL for (int at = 0; at < (KEYS < 32 ? 4 : 8); at++) {
        if (hidden >> (at / 2 * 8 + at % 2) & 1)
          scores[16 * word + at / 2 * 4 + 2 * half + at % 2] = -INFINITY;
      }
    }
  }
}

// The same for a warp tile of keys, and only under the causal rule. Padding is dealt with once, in
// store_key_gradients.
template <int COUNT>
DEVICE void mask_queries(const attention_problem &p, const warp_tile &keys, int first_query,
                         float (&scores)[COUNT]) {
  if (keys.first + 15 <= first_query + p.diagonal) return;
  const int blind = keys.token(0) - p.diagonal - first_query - warp_tile::lane() % 4 * 2;
  UNROLL for (int at = 0; at < COUNT; at++) {
    if (at / 4 * 8 + at % 2 - at / 2 % 2 * 8 < blind) scores[at] = -INFINITY;
  }
}

// Rounds a warp tile into the first operands of the next products, 16 columns to each.
template <class T, int COUNT>
DEVICE void round_tile(uint32_t (&operands)[COUNT / 8][4], const float (&values)[COUNT]) {
  UNROLL for (int at = 0; at < COUNT / 2; at++) operands[at / 4][at % 4] =
      round_pair<T>(values[2 * at], values[2 * at + 1]);
}

// Writes values * factors[half]. Neighbouring lanes trade halves, so that each store fills whole sectors.
template <class T, int COUNT>
DEVICE void store_tile(const thin_tensor &to, const warp_tile &rows, const float (&values)[COUNT],
                       const float (&factors)[2], int first_column = 0) {
  const int lane = warp_tile::lane(), column = first_column + lane % 2 * 8 + lane / 2 % 2 * 4;
  UNROLL for (int half = 0; half < 2; half++) {
    uint16_t *row = (uint16_t *)to.data + token_offset(&to, rows.batch, rows.head, rows.token(half)) + column;
    const int room = rows.token(half) < int(to.shape[2]) ? int(to.shape[3]) - column : 0;
    const float factor = factors[half];
    UNROLL for (int at = 2 * half; at < COUNT; at += 8) {
      const uint32_t left = round_pair<T>(values[at] * factor, values[at + 1] * factor);
      const uint32_t right = round_pair<T>(values[at + 4] * factor, values[at + 5] * factor);
      const uint32_t traded = shuffle(lane % 2 ? left : right, lane ^ 1);
      const packet<uint32_t, 2> four = {{lane % 2 ? traded : left, lane % 2 ? right : traded}};
      if (at / 8 * 16 < room) store_global((packet<uint32_t, 2> *)(row + at / 8 * 16), four);
    }
  }
}

// The running state of a warp tile's softmax, in base 2.
struct online_softmax {
  // A row's reference moves only when a score passes it by this much, so the accumulators seldom need
  // rescaling.
  static constexpr float SLACK = 6;

  float reference[2] = {-FLT_MAX, -FLT_MAX};
  float total[2];  // of this lane's columns
  float correction[2];
  bool has_moved;

  DEVICE void start(float blank) { total[0] = total[1] = blank; }
  DEVICE void start(const warp_tile &queries) { start(queries.blank); }

  // This lane's largest in each row.
  template <int COUNT>
  static DEVICE packet<float, 2> find_tops(const float (&scores)[COUNT], float scale_log2) {
    packet<float, 2> tops;
    UNROLL for (int half = 0; half < 2; half++) {
      float even = scores[2 * half], odd = scores[2 * half + 1];
      UNROLL for (int at = 4 + 2 * half; at < COUNT; at += 4) even = fmaxf(even, scores[at]),
                                                              odd = fmaxf(odd, scores[at + 1]);
      tops.at[half] = fmaxf(even, odd) * scale_log2;
    }
    return tops;
  }

  DEVICE void move_references(packet<float, 2> tops) {
    has_moved = true;
    UNROLL for (int half = 0; half < 2; half++) {
      float top = tops.at[half];
      UNROLL for (int distance = 1; distance < 4; distance *= 2) top =
          fmaxf(top, shuffle(top, warp_tile::lane() ^ distance));
      top = fmaxf(top, reference[half]);
      correction[half] = fast_exp2(reference[half] - top);
      reference[half] = top;
      total[half] *= correction[half];
    }
  }

  DEVICE float weight(float score, int half, float scale_log2) const {
    return fast_exp2(fmaf(score, scale_log2, -reference[half]));
  }

  // Turns scores into probabilities. `rescale` must follow before they are used.
  template <int COUNT>
  DEVICE void update_softmax(float (&scores)[COUNT], float scale_log2) {
    const packet<float, 2> tops = find_tops(scores, scale_log2);
    has_moved = warp_ballot(tops.at[0] > reference[0] + SLACK || tops.at[1] > reference[1] + SLACK);
    if (has_moved) move_references(tops);
    UNROLL for (int at = 0; at < COUNT; at++) {
      scores[at] = weight(scores[at], at / 2 % 2, scale_log2);
      total[at / 2 % 2] += scores[at];
    }
  }

  template <int COUNT>
  DEVICE void rescale(float (&acc)[COUNT]) const {
    if (!has_moved) return;
    UNROLL for (int at = 0; at < COUNT; at++) acc[at] *= correction[at / 2 % 2];
  }

  template <class T, int COUNT>
  DEVICE void store(const attention_problem &p, const warp_tile &queries, const float (&acc)[COUNT]) {
    float factors[2];
    UNROLL for (int half = 0; half < 2; half++) {
      total[half] = sum_of_lanes<4>(total[half]);
      factors[half] = total[half] == 0 ? 0 : fast_reciprocal(total[half]);
    }
    store_tile<T>(p.o, queries, acc, factors);
    const int half = warp_tile::lane() % 2, query = queries.token(half);
    if (!p.lse.data || warp_tile::lane() % 4 >= 2 || query >= p.lengths[BY_ROW]) return;
    const float lse = half ? reference[1] + log2f(total[1]) : reference[0] + log2f(total[0]);
    store_global((float *)p.lse.data + token_offset(&p.lse, queries.batch, queries.head, query), lse * LN_2);
  }
};

// ---- The backward pass ----

struct query_statistics {
  float lse, delta;  // as attention_params describes them

  // `dot` is the query's sum of o * d_o.
  static DEVICE query_statistics find(const attention_problem &p, int batch, int head, int query, float dot) {
    if (query >= p.lengths[BY_ROW]) return {INFINITY, 0};
    const float lse = load_global((const float *)p.lse.data + token_offset(&p.lse, batch, head, query));
    if (p.d_lse.data)
      dot -= load_global((const float *)p.d_lse.data + token_offset(&p.d_lse, batch, head, query));
    return {lse == -INFINITY ? INFINITY : lse * LOG2_E, lse == -INFINITY ? 0 : dot};
  }

  static DEVICE query_statistics load(const attention_params &params, int batch, int head, int query) {
    const float *from = statistics_at(&params, batch, head, query & ~1) + query % 2;
    return {load_global(from), load_global(from + 2)};
  }

  DEVICE void store(const attention_params &params, int batch, int head, int query) const {
    float *to = statistics_at(&params, batch, head, query & ~1) + query % 2;
    store_global(to, lse);
    store_global(to + 2, delta);
  }
};

// Of the elements in some words.
template <class T, int COUNT>
DEVICE float dot_product(const uint32_t (&a)[COUNT], const uint32_t (&b)[COUNT], int first = 0,
                         int stride = 1) {
  float sum = 0;
  UNROLL for (int at = first; at < COUNT; at += stride) {
    UNROLL for (int shift = 0; shift < 32; shift += 16) sum =
        fmaf(widen<T>(uint16_t(a[at] >> shift)), widen<T>(uint16_t(b[at] >> shift)), sum);
  }
  return sum;
}

// The statistics of a warp tile of queries.
struct row_statistics {
  query_statistics of[2];

  DEVICE packet<float, 2> lse_pair(int at) const { return {{of[at / 2 % 2].lse, of[at / 2 % 2].lse}}; }
  DEVICE packet<float, 2> delta_pair(int at) const { return {{of[at / 2 % 2].delta, of[at / 2 % 2].delta}}; }
};

// Those of the queries that a warp tile of keys meets, in shared memory.
struct column_statistics {
  shared_address mine;

  DEVICE explicit column_statistics(shared_address first) : mine(first + warp_tile::lane() % 4 * 16) {}

  DEVICE packet<float, 2> lse_pair(int at) const { return load_shared<packet<float, 2>>(mine + at / 4 * 64); }
  DEVICE packet<float, 2> delta_pair(int at) const {
    return load_shared<packet<float, 2>>(mine + at / 4 * 64 + 8);
  }
};

template <int COUNT, class Statistics>
DEVICE void scores_to_probs(float (&scores)[COUNT], const Statistics &statistics, float scale_log2) {
  UNROLL for (int first = 0; first < COUNT; first += 4) {
    const packet<float, 2> lse[] = {statistics.lse_pair(first), statistics.lse_pair(first + 2)};
    UNROLL for (int at = 0; at < 4; at++) scores[first + at] =
        fast_exp2(fmaf(scores[first + at], scale_log2, -lse[at / 2].at[at % 2]));
  }
}

// From the gradients of the probabilities to those of the scores, without the scale.
template <int COUNT, class Statistics>
DEVICE void through_softmax(float (&d_scores)[COUNT], const float (&probs)[COUNT],
                            const Statistics &statistics) {
  UNROLL for (int first = 0; first < COUNT; first += 4) {
    const packet<float, 2> delta[] = {statistics.delta_pair(first), statistics.delta_pair(first + 2)};
    UNROLL for (int at = 0; at < 4; at++) d_scores[first + at] =
        probs[first + at] * (d_scores[first + at] - delta[at / 2].at[at % 2]);
  }
}

template <class T, int COUNT>
DEVICE void store_query_gradient(const attention_problem &p, const warp_tile &queries,
                                 const float (&dq)[COUNT]) {
  store_tile<T>(p.dq, queries, dq, {p.scale + queries.blank, p.scale + queries.blank});
}

// Rows do not mix, so a padded key's gradients are simply dropped here.
template <class T, int COUNT>
DEVICE void store_key_gradients(const attention_problem &p, const warp_tile &keys, float (&dk)[COUNT],
                                float (&dv)[COUNT], int first_column = 0) {
  if (p.key_mask.data) {
    const bool is_padding[] = {key_is_padding(p, keys.batch, keys.token(0)),
                               key_is_padding(p, keys.batch, keys.token(1))};
    UNROLL for (int at = 0; at < COUNT; at++) {
      if (is_padding[at / 2 % 2]) dk[at] = dv[at] = 0;
    }
  }
  store_tile<T>(p.dk, keys, dk, {p.scale + keys.blank, p.scale + keys.blank}, first_column);
  store_tile<T>(p.dv, keys, dv, {1 + keys.blank, 1 + keys.blank}, first_column);
}
