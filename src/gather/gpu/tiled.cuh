// Projecting and combining for dozens of tokens, where x is too large to fetch again for every few rows.
//
// Each is a tiled product, acc[output][token] += weights[output][k] * x[token][k], with a cp.async pipeline
// that gathers the weights. In a projection, an output is a listed row and k is a column. In a combination it
// is the other way round, and the blocks of a cluster split k.
//
//                            128 outputs
//     tokens 0-31    | warp 0 | warp 1 | warp 2 | warp 3 |     all warps copy, and then multiply
//     tokens 32-63   | warp 4 | warp 5 | warp 6 | warp 7 |
//
// Shared memory is [TILED_STAGES] of the weights and then x, in swizzled rows of 128 bytes, and after them a
// flag for a bad index. At the end the accumulators, [tokens][outputs], overwrite the stages.
#pragma once

#include "gather/gpu/combine_epilogue.cuh"

template <class T>
struct tiled_product {
  static constexpr int COPIES = TILED_OUTPUTS * TILED_STEP / 8 / TILED_THREADS;  // of weights, by each thread
  static constexpr int WEIGHT_BYTES = TILED_OUTPUTS * 128;

  static_assert(TILED_OUTPUTS * TILED_TOKENS == TILED_THREADS * 32 && TILED_STEP * 2 == 128);

  const matrix_params &x;
  const int tokens, first_token;
  const int lane = thread_index() % WARP, warp = thread_index() / WARP;
  const int warp_output = warp % 4 * 32, warp_token = warp / 4 * 32;
  float acc[2][4][4] = {};

  static DEVICE shared_address stage_of(int step) {
    return shared_base() + step % TILED_STAGES * TILED_STAGE_BYTES;
  }

  DEVICE void copy_x(shared_address stage, int first, int end) const {
    const int k = first + thread_index() % 8 * 8;
    UNROLL for (int pass = 0; pass < TILED_TOKENS * 8 / TILED_THREADS; pass++) {
      const int token = pass * TILED_THREADS / 8 + thread_index() / 8;
      const bool real = first_token + token < tokens && k < end;
      cp_async(stage + WEIGHT_BYTES + swizzled(token, thread_index() % 8),
               (const uint16_t *)x.data + (real ? (first_token + token) * x.row_stride + k : 0), real);
    }
  }

  // With K_ROWS, the weights lie as two halves of [k][64 outputs]. Only `left` of the step's k count.
  template <bool K_ROWS>
  DEVICE void multiply(shared_address stage, int left) {
    const int line = lane % 8, odd = lane / 8 % 2, upper = lane / 16;
    UNROLL for (int k = 0; k < TILED_STEP; k += 16) {
      uint32_t weights[2][4], inputs[2][4];
      UNROLL for (int half = 0; half < 2; half++) {
        const int output = warp_output + 16 * half + 8 * odd;
        if constexpr (K_ROWS) {
          ldmatrix_trans(weights[half],
                         stage + swizzled(output / 64 * 64 + k + 8 * upper + line, output % 64 / 8));
        } else {
          ldmatrix(weights[half], stage + swizzled(output + line, k / 8 + upper));
        }
        ldmatrix(inputs[half],
                 stage + WEIGHT_BYTES + swizzled(warp_token + 16 * half + 8 * upper + line, k / 8 + odd));
      }
      if (K_ROWS && left < TILED_STEP) {  // a count can end inside a piece of x, whose rest may hold anything
        UNROLL for (int at = 0; at < 8; at++) {
          const int beyond = left - (k + at % 2 * 8 + lane % 4 * 2);
          inputs[at / 4][at % 4] &= beyond > 1 ? ~0U : beyond == 1 ? 0xFFFF : 0;
        }
      }
      UNROLL for (int half = 0; half < 2; half++) {
        UNROLL for (int octet = 0; octet < 4; octet++) {
          const uint32_t *input = inputs[octet / 2] + octet % 2 * 2;
          mma<T>(acc[half][octet], weights[half], {input[0], input[1]});
        }
      }
    }
  }

  // Calls copy_weights(stage, first k) for each step in order, ahead of the products.
  template <bool K_ROWS, class Copy>
  DEVICE void run(int begin, int end, Copy copy_weights) {
    const int steps = (end - begin + TILED_STEP - 1) / TILED_STEP;
    KEEP_ROLLED for (int step = 1 - TILED_STAGES; step < steps; step++) {
      cp_async_wait<TILED_STAGES - 2>();
      sync_block();
      if (const int next = step + TILED_STAGES - 1; next < steps) {
        copy_weights(stage_of(next), begin + next * TILED_STEP);
        copy_x(stage_of(next), begin + next * TILED_STEP, end);
      }
      cp_async_commit();
      if (step >= 0) multiply<K_ROWS>(stage_of(step), end - begin - step * TILED_STEP);
    }
    sync_block();
  }

  // Leaves the accumulators in shared memory, where the stages were.
  static DEVICE shared_address acc_at(int token, int output) {
    return shared_base() + (token * acc_pitch(TILED_OUTPUTS) + output) * 4;
  }

  DEVICE void share_acc(bool poisoned) const {
    UNROLL for (int at = 0; at < 32; at++) {
      const int half = at / 16, octet = at / 4 % 4;
      store_shared(acc_at(warp_token + 8 * octet + lane % 4 * 2 + at % 2,
                          warp_output + 16 * half + lane / 4 + at % 4 / 2 * 8),
                   poisoned ? not_a_number() : acc[half][octet][at % 4]);
    }
  }
};

// If gated, the lower half of a block's outputs are gate rows and the rest up rows.
template <class T, bool HOPPER>
DEVICE void project_tiled(const project_params &p) {
  using product = tiled_product<T>;
  if constexpr (HOPPER) {
    wait_for_previous_kernel();
    allow_next_kernel();
  }
  const int token_tiles = (p.tokens + TILED_TOKENS - 1) / TILED_TOKENS, count = load_count(p.list);
  const int entries = p.gated ? TILED_OUTPUTS / 2 : TILED_OUTPUTS;
  const int first_entry = block_index() / token_tiles * entries;
  product tile = {p.x, p.tokens, block_index() % token_tiles * TILED_TOKENS};
  auto neuron_at = [&](int output) {
    const int entry = first_entry + (output & (entries - 1));
    return load_entry(p.list, entry, entry < count).below(p.list.neurons);
  };
  auto output_of = [](int copy) { return copy * TILED_THREADS / 8 + thread_index() / 8; };
  const uint16_t *rows[product::COPIES];
  UNROLL for (int copy = 0; copy < product::COPIES; copy++) {
    const int neuron = neuron_at(output_of(copy));
    rows[copy] =
        neuron == OUT_OF_RANGE ? nullptr : address_of<T>(output_of(copy) < entries ? p.weight : p.up, neuron);
  }
  tile.template run<false>(0, first_entry < count ? p.hidden : 0, [&](shared_address stage, int first) {
    const int column = first + thread_index() % 8 * 8;
    UNROLL for (int copy = 0; copy < product::COPIES; copy++) {
      const bool real = rows[copy] && column < p.hidden;
      cp_async(stage + swizzled(output_of(copy), thread_index() % 8), real ? rows[copy] + column : p.x.data,
               real);
    }
  });
  tile.share_acc(false);
  sync_block();

  const int output = thread_index() & (entries - 1), entry = first_entry + output, neuron = neuron_at(output);
  if (entry >= p.list.length) return;
  const bool computed = neuron != OUT_OF_RANGE, unused = count != OUT_OF_RANGE && entry >= count;
  const float bias = computed ? load_bias<T>(p.bias, neuron) : 0;
  const float up_bias = computed ? load_bias<T>(p.up_bias, neuron) : 0;
  const int tokens = int(smaller(TILED_TOKENS, p.tokens - tile.first_token));
  for (int token = thread_index() / entries; token < tokens; token += TILED_THREADS / entries) {
    float value = activated(load_shared<float>(product::acc_at(token, output)) + bias, p.activation);
    if (p.gated) value *= load_shared<float>(product::acc_at(token, output + entries)) + up_bias;
    if (!computed) value = unused ? 0 : not_a_number();
    store_global(address_of<T>(p.y, tile.first_token + token, entry), to_bits<T>(value));
  }
}

template <class T, bool HOPPER>
DEVICE void combine_tiled(const combine_params &p) {
  using product = tiled_product<T>;
  constexpr int PIECES = TILED_OUTPUTS / 8;
  const shared_address poison_flag = shared_base() + TILED_STAGES * TILED_STAGE_BYTES;
  if (thread_index() == 0) store_shared(poison_flag, 0);
  if constexpr (HOPPER) wait_for_previous_kernel();
  const int token_tiles = (p.tokens + TILED_TOKENS - 1) / TILED_TOKENS, count = load_count(p.list);
  const int rank = block_index() % p.split, place = block_index() / p.split;
  const int first_column = place / token_tiles * TILED_OUTPUTS, piece_index = thread_index() % PIECES;
  const int share = (count + p.split * TILED_STEP - 1) / (p.split * TILED_STEP) * TILED_STEP;
  const int begin = rank * share, end = int(larger(begin, smaller(count, begin + share)));
  product tile = {p.x, p.tokens, place % token_tiles * TILED_TOKENS};

  auto k_of = [](int copy) { return copy * TILED_THREADS / PIECES + thread_index() / PIECES; };
  raw_integer listed[product::COPIES];  // a step ahead of the copies
  auto load_listed = [&](int first) {
    UNROLL for (int copy = 0; copy < product::COPIES; copy++) {
      listed[copy] = load_entry(p.list, first + k_of(copy), first + k_of(copy) < end);
    }
  };
  load_listed(begin);
  tile.template run<true>(begin, end, [&](shared_address stage, int first) {
    const int column = first_column + 8 * piece_index;
    UNROLL for (int copy = 0; copy < product::COPIES; copy++) {
      const int neuron = listed[copy].below(p.list.neurons);
      if (neuron == OUT_OF_RANGE && first + k_of(copy) < end) atomic_increment_shared(poison_flag);
      const bool real = neuron != OUT_OF_RANGE && column < p.hidden;
      cp_async(stage + swizzled(piece_index / 8 * 64 + k_of(copy), piece_index % 8),
               (const uint16_t *)p.weight.data + (real ? neuron * p.weight.row_stride + column : 0), real);
    }
    load_listed(first + TILED_STEP);
  });
  if constexpr (HOPPER) allow_next_kernel();
  tile.share_acc(count == OUT_OF_RANGE || load_shared<int>(poison_flag) != 0);

  const bool clustered = HOPPER && p.split > 1;
  sync_block();
  if constexpr (HOPPER) {
    if (clustered) sync_cluster();
  }
  const int tokens = int(smaller(TILED_TOKENS, p.tokens - tile.first_token)), output = 4 * tile.lane;
  for (int token = tile.warp * p.split + rank; token < tokens; token += p.split * TILED_THREADS / WARP) {
    const shared_address at = product::acc_at(token, output);
    four_floats total = load_shared<four_floats>(at);
    if constexpr (HOPPER) {
      if (clustered) total = sum_over_cluster(at, p.split);
    }
    store_combined<T>(p, tile.first_token + token, first_column + output, total);
  }
  if constexpr (HOPPER) {
    if (clustered) sync_cluster_relaxed();  // a block's shared memory must outlive its readers
  }
}
