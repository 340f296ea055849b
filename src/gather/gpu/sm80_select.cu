// Selection by threshold and top-k, in one block: a layer's scores are too few to share out.
#include "gather/format/ranking.h"
#include "gather/gpu/elements.cuh"
#include "gather/gpu/scan.cuh"

struct select_kernel {
  static constexpr int WARPS = SELECT_THREADS / WARP, BATCH = 8;

  const select_params &p;
  // Each thread owns a run of neurons. Its length is odd, which spreads the threads over the banks.
  const int run_length = (p.list.neurons + SELECT_THREADS - 1) / SELECT_THREADS | 1;
  const int begin = thread_index() * run_length, end = int(smaller(begin + run_length, p.list.neurons));

  // Shared memory: a histogram, words for three scans, the verdict on a digit, and as many keys as fit.
  static DEVICE shared_address bin(int digit) { return shared_base() + 4 * digit; }
  static DEVICE shared_address scan_words(int scan) { return bin(DIGIT_VALUES) + 4 * WARPS * scan; }
  static DEVICE shared_address digit_result() { return scan_words(3); }
  static DEVICE shared_address cached(int neuron) {
    return shared_base() + SELECT_SCRATCH_BYTES + 4 * neuron;
  }

  // Keys for COUNT neurons, a block apart. Those that do not pass get zero.
  template <class T, int COUNT>
  DEVICE void compute_keys_as(uint32_t (&keys)[COUNT], int first) const {
    for (int token = 0; token < p.tokens; token++) {
      bits_of<T> scores[COUNT];
      UNROLL for (int at = 0; at < COUNT; at++) {
        int neuron = int(smaller(first + at * SELECT_THREADS, p.list.neurons - 1));
        scores[at] = load_global(address_of<T>(p.scores, token, neuron));
      }
      UNROLL for (int at = 0; at < COUNT; at++) {
        uint32_t key = score_key(to_float<T>(scores[at]), p.is_signed);
        if (key >= p.least_key && key > keys[at]) keys[at] = key;
      }
    }
  }

  template <int COUNT>
  DEVICE void compute_keys(uint32_t (&keys)[COUNT], int first) const {
    if (p.dtype == THIN_F16) return compute_keys_as<f16>(keys, first);
    if (p.dtype == THIN_BF16) return compute_keys_as<bf16>(keys, first);
    compute_keys_as<f32>(keys, first);
  }

  DEVICE void cache_keys() const {
    for (int first = thread_index(); first < p.cached_keys; first += BATCH * SELECT_THREADS) {
      uint32_t keys[BATCH] = {};
      compute_keys(keys, first);
      UNROLL for (int at = 0; at < BATCH; at++) {
        int neuron = first + at * SELECT_THREADS;
        if (neuron < p.cached_keys) store_shared(cached(neuron), keys[at]);
      }
    }
    sync_block();
  }

  DEVICE uint32_t key_of(int neuron) const {
    if (neuron < p.cached_keys) return load_shared<uint32_t>(cached(neuron));
    uint32_t keys[1] = {};
    compute_keys(keys, neuron);
    return keys[0];
  }

  // Keys above `key` are taken, and the first `ties` of those equal to it.
  struct alignas(8) cut {
    uint32_t key;
    int ties;
  };

  // There must be more neurons than the list holds, and it must hold some.
  DEVICE cut find_cut() const {
    cut found = {0, p.list.length};
    const int digit = DIGIT_VALUES - 1 - thread_index();  // the highest comes first in the scan
    for (int shift = KEY_BITS - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
      if (digit >= 0) store_shared(bin(digit), 0);
      sync_block();
      for (int neuron = begin; neuron < end; neuron++) {
        uint32_t head = key_of(neuron) >> shift;
        if (head >> DIGIT_BITS == found.key) atomic_increment_shared(bin(head % DIGIT_VALUES));
      }
      sync_block();
      int here = digit >= 0 ? load_shared<int>(bin(digit)) : 0;
      int higher = scan_block<WARPS>(here, scan_words(0)).before;
      if (higher < found.ties && found.ties <= higher + here) {
        store_shared(digit_result(), cut{found.key << DIGIT_BITS | digit, found.ties - higher});
      }
      sync_block();
      found = load_shared<cut>(digit_result());
    }
    return {found.key, found.key == 0 ? 0 : found.ties};
  }

  static DEVICE void store_integer(void *data, int64_t at, bool wide, int value) {
    if (wide) return store_global((int64_t *)data + at, int64_t(value));
    store_global((int32_t *)data + at, value);
  }

  DEVICE void store_entry(int entry, int neuron) const {
    store_integer(p.list.indices.data, entry * p.list.indices.stride, p.list.wide_indices, neuron);
  }

  DEVICE void run() const {
    cache_keys();
    cut least = {p.list.length == 0 ? UINT32_MAX : 0, 0};
    if (p.list.length > 0 && p.list.length < p.list.neurons) least = find_cut();

    int above = 0, equal = 0;
    for (int neuron = begin; neuron < end; neuron++) {
      uint32_t key = key_of(neuron);
      above += key > least.key;
      equal += key == least.key;
    }
    int ties = least.ties > 0 ? least.ties - scan_block<WARPS>(equal, scan_words(1)).before : 0;
    prefix_sum place = scan_block<WARPS>(above + int(larger(0, smaller(ties, equal))), scan_words(2));
    for (int neuron = begin; neuron < end; neuron++) {
      uint32_t key = key_of(neuron);
      if (key > least.key || (key == least.key && ties-- > 0)) store_entry(place.before++, neuron);
    }
    for (int entry = place.total + thread_index(); entry < p.list.length; entry += SELECT_THREADS) {
      store_entry(entry, -1);
    }
    if (p.list.count && thread_index() == 0) store_integer(p.list.count, 0, p.list.wide_count, place.total);
  }
};

KERNEL(sm80_select, select_params, SELECT_THREADS, 1) { select_kernel{params}.run(); }
