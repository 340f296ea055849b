// The small kernels that prepare attention's operands.
#include "attention/gpu/warp_tile.cuh"

KERNEL(sm80_attention_copy, stack_copy_params, 256, 1) {
  const int64_t *shape = params.to.shape, count = shape[0] * shape[1] * shape[2] * shape[3];
  for (int64_t at = int64_t(block_index()) * block_threads() + thread_index(); at < count;
       at += int64_t(grid_blocks()) * block_threads()) {
    int64_t rest = at, from = 0, to = 0;
    KEEP_ROLLED for (int axis = 3; axis >= 0; axis--) {
      from += rest % shape[axis] * params.from.strides[axis];
      to += rest % shape[axis] * params.to.strides[axis];
      rest /= shape[axis];
    }
    store_global((uint16_t *)params.to.data + to, load_global((const uint16_t *)params.from.data + from));
  }
}

// A block takes 32 queries, with eight lanes to each.
template <class T>
DEVICE void find_statistics(const attention_params &params) {
  using piece = packet<uint32_t, 4>;
  const attention_problem &p = params.problem;
  const int per_plane = params.padded_queries / 32, plane = block_index() / per_plane;
  const int batch = plane / p.heads, head = plane % p.heads;
  const int query = block_index() % per_plane * 32 + thread_index() / 8;
  const bool is_real = query < p.lengths[BY_ROW];
  float dot = 0;
  for (int at = thread_index() % 8 * 8; is_real && at < p.size; at += 64) {
    auto read = [&](const thin_tensor &from) {
      return load_global(
          (const piece *)((const uint16_t *)from.data + token_offset(&from, batch, head, query) + at));
    };
    dot += dot_product<T>(read(p.o).at, read(p.d_o).at);
  }
  dot = sum_of_lanes<8>(dot);
  if (thread_index() % 8 == 0)
    query_statistics::find(p, batch, head, query, dot).store(params, batch, head, query);
}

KERNEL(sm80_attention_statistics_f16, attention_params, 256, 1) { find_statistics<f16>(params); }
KERNEL(sm80_attention_statistics_bf16, attention_params, 256, 1) { find_statistics<bf16>(params); }
