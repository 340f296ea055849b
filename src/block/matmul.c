/* thin_block_matmul: check, restate as a block_product, choose, launch. */
#include "block/block.h"
#include "core/dtype.h"
#include "core/status.h"
#include "core/tensor.h"
#include "cpu/cpu.h"

DECLARE_VECTOR_KERNELS(block_gemm);
DECLARE_VECTOR_KERNELS(block_gemv);
extern const kernel block_decode[], block_sm90_matmul[], block_sm80_matmul[];

static const kernel *const files[] = {
    block_decode,
    block_sm90_matmul,
    block_sm80_matmul,
    VECTOR_VARIANTS(block_gemv),
    VECTOR_VARIANTS(block_gemm),
    NULL,
};

const kernel_table block_matmul_table = {"block_matmul", files};

/* A dense operand that is rows by columns once it has been transposed, if it is to be. */
static thin_status check_dense(const block_product *p, const thin_tensor *tensor, const char *name,
                               bool is_transposed, int64_t rows, int64_t columns) {
  const int64_t shape[] = {p->batch, p->heads, is_transposed ? columns : rows,
                           is_transposed ? rows : columns};
  return check_stack(tensor, name, p->out.dtype, shape);
}

static thin_status check_shapes(const block_product *p, thin_block_mode mode, const thin_tensor *a,
                                const thin_tensor *b, const thin_tensor *c, bool flip_a, bool flip_b) {
  const layout_view *layout = &p->layout;
  const int64_t across = (int64_t)layout->lengths[p->side] * layout->block;
  const int64_t along = (int64_t)layout->lengths[1 - p->side] * layout->block;
  const thin_dtype dtype = c->dtype;
  if (mode == THIN_SDD) {
    int64_t depth = a->shape[flip_a ? 2 : 3];
    TRY(check_packed_blocks(c, "c", dtype, layout, p->batch, p->heads));
    TRY(check_dense(p, a, "a", flip_a, across, depth));
    return check_dense(p, b, "b", flip_b, depth, along);
  }
  if (mode == THIN_DSD) {
    int64_t columns = b->shape[flip_b ? 2 : 3];
    TRY(check_packed_blocks(a, "a", dtype, layout, p->batch, p->heads));
    TRY(check_dense(p, b, "b", flip_b, along, columns));
    return check_dense(p, c, "c", false, across, columns);
  }
  int64_t rows = a->shape[flip_a ? 3 : 2];
  TRY(check_packed_blocks(b, "b", dtype, layout, p->batch, p->heads));
  TRY(check_dense(p, a, "a", flip_a, rows, along));
  return check_dense(p, c, "c", false, rows, across);
}

thin_status thin_block_matmul(const thin_context *context, const thin_layout *layout, thin_block_mode mode,
                              const thin_tensor *a, const thin_tensor *b, const thin_tensor *c,
                              const thin_block_matmul_options *options, const thin_call *call) {
  TRY(check_context(context));
  thin_block_matmul_options settings;
  TRY(READ_STRUCT(&settings, options));
  if (mode < THIN_SDD || mode > THIN_DDS) return FAIL(THIN_INVALID, "%d is not a mode", (int)mode);
  block_product p = {.is_sampled = mode == THIN_SDD};
  thin_tensor layout_bytes;
  TRY(check_layout(layout, &p.layout, &layout_bytes));
  TRY(check_tensor(a, "a", 4, DTYPES_FLOAT));
  TRY(check_tensor(b, "b", 4, DTYPE_BIT(a->dtype)));
  TRY(check_tensor(c, "c", 4, DTYPE_BIT(a->dtype)));

  /* dds is the transpose of a dsd. */
  const bool flip_a = settings.transpose_a, flip_b = settings.transpose_b;
  const thin_tensor left = flip_a ? transposed(*a) : *a, right = flip_b ? *b : transposed(*b);
  p.own = mode == THIN_DDS ? right : left;
  p.other = mode == THIN_DDS ? left : right;
  p.out = mode == THIN_DDS ? transposed(*c) : *c;
  p.side = (mode == THIN_DSD && flip_a) || (mode == THIN_DDS && !flip_b) ? BY_COLUMN : BY_ROW;
  p.batch = (int)p.other.shape[0];
  p.heads = (int)p.other.shape[1];

  TRY(check_shapes(&p, mode, a, b, c, flip_a, flip_b));
  TRY(check_writable(c, "c"));
  TRY(check_apart(c, "c", a, "a"));
  TRY(check_apart(c, "c", b, "b"));
  TRY(check_apart(c, "c", &layout_bytes, "the layout"));
  return dispatch(&block_matmul_table, context, c->dtype, tensor_is_empty(c) ? NULL : &p, call);
}
