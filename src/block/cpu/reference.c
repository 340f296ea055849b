/* A block_product in the plainest C: what the tuned kernels compute. It runs only when forced. */
#include "block/block.h"
#include "cpu/activation.h"

static float element(const thin_tensor *stack, int batch, int plane, int64_t row, int64_t column) {
  return load_float(stack->data, stack->dtype, offset_in(stack, batch, plane, row, column));
}

static void store(const block_product *p, int batch, int plane, int64_t i, int64_t j, float sum) {
  if (p->bias.data) sum += load_float(p->bias.data, p->bias.dtype, i * p->bias.strides[0]);
  store_float(p->out.data, p->out.dtype, offset_in(&p->out, batch, plane, i, j),
              activate(sum, p->activation));
}

static void listed_row(const block_product *p, int batch, int head, const line_work *line, int row) {
  const int64_t block = p->layout.block, i = line->index * block + row;
  for (int64_t j = 0; i < p->out.shape[2] && j < p->out.shape[3]; j++) {
    float sum = 0;
    for (const layout_entry *entry = line->entries; entry < line->entries + line->count; entry++) {
      for (int64_t k = 0; k < smaller(block, p->other.shape[3] - entry->index * block); k++) {
        sum += element(&p->own, batch, line->slot_base + entry->slot, row, k) *
               element(&p->other, batch, head, j, entry->index * block + k);
      }
    }
    store(p, batch, head, i, j, sum);
  }
}

static void sampled_row(const block_product *p, int batch, int head, const line_work *line, int row) {
  const int64_t block = p->layout.block;
  for (const layout_entry *entry = line->entries; entry < line->entries + line->count; entry++) {
    for (int64_t column = 0; column < block; column++) {
      float sum = 0;
      for (int64_t k = 0; k < p->other.shape[3]; k++) {
        sum += element(&p->own, batch, head, line->index * block + row, k) *
               element(&p->other, batch, head, entry->index * block + column, k);
      }
      store(p, batch, line->slot_base + entry->slot, row, column, sum);
    }
  }
}

static thin_status launch(const kernel_job *job) {
  const block_product *p = job->problem;
  if (p->is_sampled) zero_spare_slots(&p->layout, &p->out, p->heads);
  for (int plane = 0; plane < p->batch * p->heads; plane++) {
    const int batch = plane / p->heads, head = plane % p->heads;
    for (int rank = 0; rank < p->layout.lengths[p->side]; rank++) {
      const line_work line = layout_work(&p->layout, p->side, batch, head, rank);
      for (int row = 0; row < p->layout.block; row++)
        (p->is_sampled ? sampled_row : listed_row)(p, batch, head, &line, row);
    }
  }
  return THIN_OK;
}

const kernel block_matmul_reference[] = {
    {.name = "reference",
     .target = TARGET_PLAIN,
     .dtypes = DTYPES_FLOAT,
     .cost = reference_cost,
     .launch = launch},
    {0},
};
