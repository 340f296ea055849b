/* thin_block_softmax and its backward pass: check, choose, launch. */
#include <inttypes.h>

#include "block/gpu/launch.h"
#include "core/dtype.h"
#include "core/status.h"
#include "core/tensor.h"
#include "cpu/cpu.h"

/* Enough to keep the average row in registers. Past eight, the forward pass would rather read half again. */
static int warps_for(const softmax_problem *p) {
  const int64_t entries = divide_up(p->layout.capacity, (int64_t)p->layout.heads * p->layout.lengths[BY_ROW]);
  const int64_t enough = divide_up(entries, SOFTMAX_KEPT);
  const int64_t warps = p->is_backward || enough <= 8 ? enough : larger(8, enough / 2);
  return (int)larger(2, smaller(warps, SOFTMAX_MAX_WARPS));
}

static thin_status launch_on_gpu(const kernel_job *job) {
  const softmax_problem *p = job->problem;
  const int64_t row_groups = p->layout.block * p->layout.block / SOFTMAX_GROUP_ELEMENTS;
  const entry_name entry =
      name_entry(p->in.dtype, "sm80_block_softmax%s%s", p->is_backward ? "_backward" : "",
                 p->mask_count > 0 || !p->is_aligned ? "_general" : "");
  cuda_grid grid = {.entry = entry.text,
                    .blocks = row_groups * p->batch * p->heads * p->layout.lengths[BY_ROW],
                    .threads = 32 * warps_for(p),
                    .shared_bytes = sizeof(float[2][SOFTMAX_MAX_WARPS * 32])};
  return cuda_launch(job, &grid, p);
}

static const kernel gpu_softmax[] = {{"sm80_softmax", TARGET_SM80, DTYPES_FLOAT, .launch = launch_on_gpu},
                                     {0}};

DECLARE_VECTOR_KERNELS(block_softmax);

static const kernel *const files[] = {gpu_softmax, VECTOR_VARIANTS(block_softmax), NULL};

const kernel_table block_softmax_table = {"block_softmax", files};

/* What both passes need. A shared layout serves as many heads as there are slots for. */
static thin_status describe(softmax_problem *p, const thin_layout *layout, const thin_tensor *in,
                            const char *in_name, const thin_tensor *out, const char *out_name,
                            const float *scale) {
  thin_tensor layout_bytes;
  TRY(check_layout(layout, &p->layout, &layout_bytes));
  TRY(check_tensor(in, in_name, 4, DTYPES_FLOAT));
  p->batch = (int)in->shape[0];
  p->heads = p->layout.heads;
  if (p->heads == 1 && p->layout.capacity > 0) p->heads = (int)divide_up(in->shape[1], p->layout.capacity);
  TRY(check_packed_blocks(in, in_name, in->dtype, &p->layout, p->batch, p->heads));
  TRY(check_stack(out, out_name, in->dtype, in->shape));
  TRY(check_writable(out, out_name));
  TRY(check_apart(out, out_name, &layout_bytes, "the layout"));
  if (!tensors_are_the_same(in, out)) TRY(check_apart(out, out_name, in, in_name));
  p->in = *in;
  p->out = *out;
  p->scale = scale ? *scale : 1;
  p->is_aligned = runs_are_aligned(in, 3, 16) && runs_are_aligned(out, 3, 16);
  return THIN_OK;
}

/* `axes` says which of [batch, heads, M, N] the mask has. */
static thin_status add_mask(softmax_problem *p, const thin_tensor *mask, const char *name, int rank,
                            const int *axes) {
  static const char *const axis_names[] = {"batch entries", "heads", "rows", "columns"};
  if (!mask) return THIN_OK;
  TRY(check_tensor(mask, name, rank, DTYPES_FLOAT | DTYPE_BIT(THIN_U8)));
  const int64_t block = p->layout.block;
  thin_tensor spread = {
      mask->data, mask->dtype, 4,
      .shape = {p->batch, p->heads, p->layout.lengths[BY_ROW] * block, p->layout.lengths[BY_COLUMN] * block}};
  for (int at = 0; at < rank; at++) {
    bool is_known = axes[at] != 1 || p->layout.capacity > 0 || p->layout.heads > 1;
    if (is_known && mask->shape[at] != spread.shape[axes[at]]) {
      return FAIL(THIN_INVALID, "%s has %" PRId64 " %s; expected %" PRId64, name, mask->shape[at],
                  axis_names[axes[at]], spread.shape[axes[at]]);
    }
    spread.strides[axes[at]] = mask->strides[at];
  }
  p->mask_is_aligned[p->mask_count] = runs_are_aligned(&spread, 3, 16);
  p->masks[p->mask_count++] = spread;
  return check_apart(&p->out, "y", mask, name);
}

thin_status thin_block_softmax(const thin_context *context, const thin_layout *layout, const thin_tensor *x,
                               const thin_tensor *y, const thin_block_softmax_options *options,
                               const thin_call *call) {
  TRY(check_context(context));
  thin_block_softmax_options settings;
  TRY_READ_RESERVING(&settings, options);
  softmax_problem p = {.is_causal = settings.is_causal};
  TRY(describe(&p, layout, x, "x", y, "y", settings.scale));
  TRY(add_mask(&p, settings.bias, "bias", 4, (int[]){0, 1, 2, 3}));
  TRY(add_mask(&p, settings.key_padding_mask, "key_padding_mask", 2, (int[]){0, 3}));
  TRY(add_mask(&p, settings.attention_mask, "attention_mask", 2, (int[]){2, 3}));
  return dispatch(&block_softmax_table, context, x->dtype, tensor_is_empty(y) ? NULL : &p, call);
}

thin_status thin_block_softmax_backward(const thin_context *context, const thin_layout *layout,
                                        const thin_tensor *y, const thin_tensor *dy, const thin_tensor *dx,
                                        const thin_block_softmax_options *options, const thin_call *call) {
  TRY(check_context(context));
  thin_block_softmax_options settings;
  TRY_READ_RESERVING(&settings, options);
  softmax_problem p = {.is_backward = true};
  TRY(describe(&p, layout, dy, "dy", dx, "dx", settings.scale));
  TRY(check_stack(y, "y", dy->dtype, dy->shape));
  TRY(check_apart(dx, "dx", y, "y"));
  p.y = *y;
  p.is_aligned &= runs_are_aligned(y, 3, 16);
  return dispatch(&block_softmax_table, context, y->dtype, tensor_is_empty(dx) ? NULL : &p, call);
}
