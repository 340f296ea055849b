/* Running the probe kernels. */
#pragma once

#include "cuda/host/launch.h"
#include "probes.h"
#include "tensors.h"

enum { PROBE_WORDS = 2048, MAPPED_ROWS = 10, MAPPED_COLUMNS = 72, MAPPED_PITCH = 80, BOX_ROWS = 8 };

/* Both buffers are also mapped as 16-bit matrices. The input starts random, and the output as all ones. */
typedef struct {
  test_tensor in, out;
  uint32_t *given, *got;
} probe;

static inline probe make_probe(void) {
  probe made = {.in = make_vector(THIN_F32, PROBE_WORDS, TIGHT),
                .out = make_vector(THIN_F32, PROBE_WORDS, TIGHT)};
  made.given = (uint32_t *)made.in.host;
  made.got = (uint32_t *)made.out.host;
  for (int at = 0; at < PROBE_WORDS; at++) made.given[at] = (uint32_t)random_bits(&seed);
  return made;
}

typedef thin_status (*buffer_mapping)(tensor_map *map, const test_tensor *buffer, int variant);

static inline thin_status launch_probe(const probe *p, cuda_grid grid, int variant, int launches,
                                       buffer_mapping map) {
  upload(&p->in);
  probe_params params = {.in = p->in.view.data, .out = p->out.view.data, .variant = variant};
  if (!grid.shared_bytes) grid.shared_bytes = PROBE_SHARED_BYTES;
  bool switched;
  CHECK_OK(cuda_enter(context->cuda, &switched));
  thin_status status = map(&params.in_map, &p->in, variant);
  if (status == THIN_OK) status = map(&params.out_map, &p->out, variant);
  while (status == THIN_OK && launches-- > 0)
    status = cuda_launch(&(kernel_job){.context = context}, &grid, &params);
  cuda_leave(switched);
  if (status == THIN_OK) download(&p->out);
  return status;
}

static inline thin_status map_as_matrix(tensor_map *map, const test_tensor *buffer, int variant) {
  (void)variant;
  thin_tensor matrix = thin_matrix(buffer->device, THIN_F16, MAPPED_ROWS, MAPPED_COLUMNS);
  matrix.strides[0] = MAPPED_PITCH;
  return context_runs(context, TARGET_SM90) ? cuda_map_matrix(map, &matrix, BOX_ROWS) : THIN_OK;
}

static inline thin_status run_probe(const probe *p, cuda_grid grid, int variant, int launches) {
  return launch_probe(p, grid, variant, launches, map_as_matrix);
}

/* One launch, on random input. A `cluster` of zero means none. */
static inline probe run_random_probe(const char *entry, int blocks, int threads, int cluster) {
  probe p = make_probe();
  CHECK_OK(run_probe(
      &p, (cuda_grid){.entry = entry, .blocks = blocks, .threads = threads, .cluster = cluster}, 0, 1));
  return p;
}

static inline uint16_t half_at(const uint32_t *words, int at) {
  return (uint16_t)(words[at / 2] >> at % 2 * 16);
}

/* Where a 16-bit element lies once rows of this many bytes have been swizzled. */
static inline int swizzle(int element, int row_bytes) {
  return element ^ (element / 64 % (row_bytes / 16)) * 8;
}

/* Where a thread's sum lies in the result of an mma or a wgmma. */
static inline int row_of_sum(int thread, int sum) {
  return thread / 32 * 16 + thread % 32 / 4 + sum / 2 % 2 * 8;
}
static inline int column_of_sum(int thread, int sum) { return sum / 4 * 8 + thread % 4 * 2 + sum % 2; }
