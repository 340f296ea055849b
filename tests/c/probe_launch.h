/* Running the probe kernels. */
#pragma once

#include "cuda/launch.h"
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

static inline thin_status map_probe_buffer(tensor_map *map, const test_tensor *buffer) {
  thin_tensor matrix = thin_matrix(buffer->device, THIN_F16, MAPPED_ROWS, MAPPED_COLUMNS);
  matrix.strides[0] = MAPPED_PITCH;
  return context_runs(context, TARGET_SM90) ? cuda_map_matrix(map, &matrix, BOX_ROWS) : THIN_OK;
}

static inline thin_status run_probe(const probe *p, cuda_grid grid, int variant, int launches) {
  upload(&p->in);
  probe_params params = {.in = p->in.view.data, .out = p->out.view.data, .variant = variant};
  if (!grid.shared_bytes) grid.shared_bytes = PROBE_SHARED_BYTES;
  bool switched;
  CHECK_OK(cuda_enter(context->cuda, &switched));
  thin_status status = map_probe_buffer(&params.in_map, &p->in);
  if (status == THIN_OK) status = map_probe_buffer(&params.out_map, &p->out);
  while (status == THIN_OK && launches-- > 0)
    status = cuda_launch(&(kernel_job){.context = context}, &grid, &params);
  cuda_leave(switched);
  if (status == THIN_OK) download(&p->out);
  return status;
}
