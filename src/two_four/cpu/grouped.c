/* The grouped product on the CPU. Each expert is a plain product, by the kernel that suits its tokens. */
#include "core/dtype.h"
#include "core/status.h"
#include "core/tensor.h"
#include "core/view.h"
#include "two_four/two_four.h"

static linear_problem product_of(const linear_problem *all, int64_t expert, int64_t begin, int64_t end) {
  linear_problem p = *all;
  p.experts = 0;
  p.tokens = end - begin;
  p.x = rows_of(&all->x, begin, p.tokens);
  p.x_scale = rows_of(&all->x_scale, begin, p.tokens);
  p.y = rows_of(&all->y, begin, p.tokens);
  const int64_t skipped = expert * all->expert_bytes;
  for (linear_part *part = p.parts; part < p.parts + p.part_count; part++) {
    part->weight += skipped;
    if (part->scale) part->scale += skipped / (int64_t)sizeof(float);
    if (part->int4_scales) part->int4_scales += skipped;
    if (part->bias.data)
      part->bias.data = (char *)part->bias.data + expert * all->expert_bias_stride * dtype_bytes(p.dtype);
  }
  return p;
}

/* Enough for any kernel, even if one expert gets all tokens. */
static size_t workspace(const kernel_job *job) {
  const linear_problem *all = job->problem, widest = product_of(all, 0, 0, all->tokens);
  int64_t most = 0;
  const kernel *row;
  for (size_t at = 0; (row = kernel_at(two_four_table_for(&widest), job->context, at)); at++) {
    const kernel_job plain = {job->context, &widest, .config = row->config};
    most = larger(most, (int64_t)row->workspace(&plain));
  }
  return (size_t)most + WORKSPACE_ALIGNMENT;
}

static thin_status launch(const kernel_job *job) {
  const linear_problem *all = job->problem;
  const thin_call call = {sizeof call, .workspace = job->workspace, .workspace_bytes = workspace(job)};
  int64_t begin = 0;
  for (int64_t expert = 0; expert < all->experts; expert++) {
    const int64_t end =
        smaller(load_index(all->offsets.data, THIN_I32, expert * all->offsets.strides[0]), all->tokens);
    if (end <= begin) continue;
    const linear_problem own = product_of(all, expert, begin, end);
    TRY(two_four_multiply(job->context, &own, &call));
    begin = end;
  }
  for (int64_t token = begin; token < all->tokens; token++) {
    for (int64_t at = 0; at < all->y.shape[1]; at++)
      store_float(all->y.data, all->dtype, matrix_offset(&all->y, token, at), 0);
  }
  return THIN_OK;
}

const kernel two_four_cpu_grouped[] = {
    {"cpu_grouped", TARGET_PLAIN, DTYPES_FLOAT | DTYPES_8_BIT, .workspace = workspace, .launch = launch},
    {0},
};
