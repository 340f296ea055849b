// The small kernels that prepare attention's operands.
#include <math.h>

#include "attention/gpu_params.h"
#include "cuda/device/ptx/memory.cuh"
#include "cuda/device/ptx/number.cuh"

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
  using piece = packet<uint16_t, 8>;
  const attention_problem &p = params.problem;
  const int per_plane = params.padded_queries / 32, plane = block_index() / per_plane;
  const int batch = plane / p.heads, head = plane % p.heads;
  const int query = block_index() % per_plane * 32 + thread_index() / 8;
  const bool is_real = query < p.lengths[BY_ROW];
  float delta = 0, lse = -INFINITY;
  for (int at = thread_index() % 8 * 8; is_real && at < p.size; at += 64) {
    auto read = [&](const thin_tensor &from) {
      return load_global((const piece *)((const uint16_t *)from.data + token_offset(&from, batch, head, query) + at));
    };
    const piece o = read(p.o), d_o = read(p.d_o);
    UNROLL for (int each = 0; each < 8; each++) delta += widen<T>(o.at[each]) * widen<T>(d_o.at[each]);
  }
  UNROLL for (int distance = 1; distance < 8; distance *= 2) delta += shuffle(delta, thread_index() ^ distance);
  if (thread_index() % 8 != 0) return;
  if (is_real) lse = load_global((const float *)p.lse.data + token_offset(&p.lse, batch, head, query));
  if (is_real && p.d_lse.data)
    delta -= load_global((const float *)p.d_lse.data + token_offset(&p.d_lse, batch, head, query));
  float *to = statistics_at(&params, batch, head, query & ~1) + query % 2;
  store_global(to, lse == -INFINITY ? INFINITY : lse * LOG2_E);
  store_global(to + 2, lse == -INFINITY ? 0 : delta);
}

KERNEL(sm80_attention_statistics_f16, attention_params, 256, 1) { find_statistics<f16>(params); }
KERNEL(sm80_attention_statistics_bf16, attention_params, 256, 1) { find_statistics<bf16>(params); }
