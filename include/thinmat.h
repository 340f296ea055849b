/* thinmat: sparse neural-network kernels for NVIDIA GPUs and CPUs.
 *
 * Rules that hold for every function:
 *
 * - A call returns a status, and thin_last_error() says what went wrong. A call refused as invalid or
 *   unsupported has written nothing. The library never prints and never aborts.
 * - A struct that starts with `size` wants sizeof(itself) there and zero in the fields you do not set. Zero
 *   means the default, so later releases can add fields. A null pointer to options means all defaults.
 * - Only set-up calls wait or allocate: thin_context_create, thin_pack, thin_pack_quantized and
 *   thin_import. Every other call can be captured in a CUDA graph, and made from many threads and streams
 *   at once on one context.
 * - The same inputs, device and kernel give the same bits. Sums are kept in fp32, never TF32, except
 *   where both operands are 8-bit.
 * - No size of a tensor may exceed THIN_MAX_SIZE. Element counts and offsets are 64-bit.
 */
#ifndef THINMAT_H
#define THINMAT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define THIN_API __attribute__((visibility("default")))

#define THIN_VERSION "0.1.0"
#define THIN_MAX_RANK 4
#define THIN_MAX_SIZE (INT64_C(1) << 30)
#define THIN_WHOLE_ROW (-1) /* as a group_size */

/* The version of the library that is loaded, which may be newer than THIN_VERSION. */
THIN_API const char *thin_version(void);

/* ---- Statuses ---- */

typedef enum thin_status {
  THIN_OK = 0,
  THIN_INVALID = 1,       /* the arguments make no sense */
  THIN_UNSUPPORTED = 2,   /* they make sense, but not for this device, kernel or build */
  THIN_OUT_OF_MEMORY = 3, /* a set-up call could not allocate */
  THIN_DEVICE_ERROR = 4,  /* the CUDA driver failed */
} thin_status;

/* Why this thread's latest failed call failed. The text lasts until the thread's next failure. */
THIN_API const char *thin_last_error(void);

/* ---- Tensors ---- */

typedef enum thin_dtype {
  THIN_F32 = 1,
  THIN_F16 = 2,
  THIN_BF16 = 3,
  THIN_U8 = 4,
  THIN_I32 = 5,
  THIN_I64 = 6,
  THIN_I8 = 7,
  THIN_F8_E4M3 = 8, /* PyTorch's float8_e4m3fn: up to 448, with NaN and without infinities */
  THIN_I4 = 9,      /* -8 to 7: the values of a packed weight, and never the type of a tensor */
} thin_dtype;

/* A view of memory on the context's device. `data` is aligned to one element. Strides count elements and may
 * be zero or negative. An output must not overlap itself or an input, unless the function says so. */
typedef struct thin_tensor {
  void *data;
  thin_dtype dtype;
  int32_t rank;
  int64_t shape[THIN_MAX_RANK];
  int64_t strides[THIN_MAX_RANK];
} thin_tensor;

/* A view of `length` adjacent elements. */
static inline thin_tensor thin_vector(void *data, thin_dtype dtype, int64_t length) {
  thin_tensor view = {data, dtype, 1, {length, 0, 0, 0}, {1, 0, 0, 0}};
  return view;
}

/* A view of a row-major matrix without gaps. */
static inline thin_tensor thin_matrix(void *data, thin_dtype dtype, int64_t rows, int64_t columns) {
  thin_tensor view = {data, dtype, 2, {rows, columns, 0, 0}, {columns, 1, 0, 0}};
  return view;
}

/* ---- Contexts ---- */

typedef enum thin_device {
  THIN_CPU = 0,
  THIN_CUDA = 1,
} thin_device;

/* Work on the items from `begin` up to, but not including, `end`. */
typedef void (*thin_task)(int64_t begin, int64_t end, void *argument);

/* Calls `task` on ranges that cover 0 to `count` once, from any threads, and returns when all have ended.
 * A task needs up to 128 KiB of stack. */
typedef void (*thin_parallel_for)(void *pool, int64_t count, thin_task task, void *argument);

typedef struct thin_context_options {
  size_t size;
  thin_device device;
  int32_t index;                  /* CUDA: which GPU. Its primary context is used. */
  thin_parallel_for parallel_for; /* CPU: your threads. Default: a pool that the context owns. */
  void *pool;                     /* CPU: passed to parallel_for */
  int64_t threads;                /* CPU: size of the default pool, up to 1024. Default: the usable cores. */
} thin_context_options;

/* One device, ready to compute. */
typedef struct thin_context thin_context;

/* THIN_UNSUPPORTED means that there is no driver or no such GPU, or that either is too old. */
THIN_API thin_status thin_context_create(const thin_context_options *options, thin_context **context);

/* Work and CUDA graphs that use the context must have ended. Null is allowed. */
THIN_API void thin_context_destroy(thin_context *context);

/* The hardware in words, such as "NVIDIA H100 80GB HBM3 (sm_90, 132 SMs, CUDA driver 13.0)". */
THIN_API const char *thin_context_describe(const thin_context *context);

/* The name of the index-th kernel that this device can run, or null past the last. `operation`, if given,
 * receives the name of the operation that it serves, such as "linear". Kernel names change between releases.
 */
THIN_API const char *thin_kernel_name(const thin_context *context, size_t index, const char **operation);

/* ---- How a call runs ---- */

typedef struct thin_plan {
  size_t size;
  const char *kernel; /* the kernel that would run; the text is never freed */
  size_t workspace_bytes;
} thin_plan;

typedef struct thin_call {
  size_t size;
  void *stream; /* CUDA: a cudaStream_t. Default: the legacy default stream. */

  /* Device memory, uninitialised, of any alignment, and private to the call until it has finished. */
  void *workspace;
  size_t workspace_bytes;

  /* Forces a kernel by name; one that cannot serve the call gives THIN_UNSUPPORTED. Default: the one with the
   * lowest estimated time, which depends only on the device and on types, shapes, strides and alignments. */
  const char *kernel;

  /* When set, the call checks its arguments, fills this in, and runs nothing. */
  thin_plan *plan;
} thin_call;

/* ---- Sparse weights ----
 *
 * A weight is [out, in], as in PyTorch: fp16, bf16 or fp32, except that a GPU takes no 2:4 weight in fp32. */

typedef enum thin_pattern {
  THIN_2_4 = 1, /* at most two non-zeros in each aligned group of four along a row */

  /* These two are for pruning only: no kernel makes them faster, so they cannot be packed. */
  THIN_N_M = 2,          /* `kept` values in each aligned group of `group` along a row */
  THIN_UNSTRUCTURED = 3, /* a share `sparsity` of the values, rounded to nearest, are zero */

  /* Aligned square blocks of this size, kept if they hold any non-zero. A weight need not be whole blocks,
   * but it cannot be empty, and has at most 65,536 blocks along a side. */
  THIN_BLOCK16 = 16,
  THIN_BLOCK32 = 32,
  THIN_BLOCK64 = 64,
  THIN_BLOCK128 = 128,
} thin_pattern;

typedef struct thin_prune_options {
  size_t size;
  thin_pattern pattern; /* default: THIN_2_4 */
  int32_t is_per_row;   /* unstructured only: non-zero ranks each row alone. Default: the whole weight. */
  double sparsity;      /* blocks and unstructured: the share to zero, from 0 to 1, of blocks or of values */
  int32_t kept, group;  /* THIN_N_M only: 1 <= kept <= group <= 64 */

  /* [in], fp32, and not for blocks. A value's magnitude is multiplied by its column's before ranking. Wanda
   * is this with the 2-norms of the layer's input channels, and `is_per_row` if unstructured. */
  const thin_tensor *column_scales;
} thin_prune_options;

/* Copies `weight` to `pruned`, keeping the values of largest magnitude that the pattern allows and zeroing
 * the rest. Ties keep the earlier column, and NaN counts as largest. The two may be the very same view.
 *
 * Blocks are ranked by their 2-norm over the whole weight. They and the unstructured pattern need a
 * workspace, and the latter ranks fewer than 2^32 values together. */
THIN_API thin_status thin_prune(const thin_context *context, const thin_tensor *weight,
                                const thin_tensor *pruned, const thin_prune_options *options,
                                const thin_call *call);

/* Zeroes, in place, each value of `matrix` [out, in] whose bit in `mask` is clear, as is needed after an
 * optimiser's step on a pruned weight. `mask` is uint8 [out, ceil(in / 8)], with the lowest bit first. */
THIN_API thin_status thin_apply_mask(const thin_context *context, const thin_tensor *matrix,
                                     const thin_tensor *mask, const thin_call *call);

#define THIN_MAX_SWEEP_COLUMNS 128

typedef struct thin_sweep_options {
  size_t size;
  thin_pattern pattern; /* THIN_2_4, the default, THIN_N_M or THIN_UNSTRUCTURED */
  thin_dtype dtype;     /* each kept value is rounded to this type's finite values. Default: no rounding. */
  double sparsity;      /* this and the next two are as for thin_prune */
  int32_t kept, group;
  const thin_tensor *scale; /* [out], fp32, not zero: a row is rounded to its scale times those values */
} thin_sweep_options;

/* SparseGPT's sweep (Frantar and Alistarh, 2023) over up to THIN_MAX_SWEEP_COLUMNS adjacent columns of a
 * weight, which start a group. All three tensors are fp32. examples/sparsegpt.c prunes a whole layer with it.
 *
 * `factor` [columns, columns] is their diagonal block of U, the upper Cholesky factor of the inverse Hessian;
 * only its upper triangle is read. From left to right, each value of `weight` [out, columns] is zeroed or
 * rounded in place. What it lost, divided by U[j][j], goes to `errors` [out, columns], and that times row j
 * of U is taken from the values to its right. The caller does the same for the columns beyond these.
 *
 * Values rank by |w| / U[j][j]: a group's when the sweep reaches it, and unstructured ones at the start, over
 * all rows, which needs a workspace. */
THIN_API thin_status thin_sparsegpt_sweep(const thin_context *context, const thin_tensor *weight,
                                          const thin_tensor *factor, const thin_tensor *errors,
                                          const thin_sweep_options *options, const thin_call *call);

/* A weight in the form that one device's kernels read. The form is private and changes between releases, so
 * store what thin_export gives, never these bytes. Only this library may write them: kernels fetch them
 * before earlier work on the stream has ended, which is safe because every call that packs ends with a fence.
 */
typedef struct thin_packed {
  size_t size;
  thin_pattern pattern; /* set by you */
  thin_dtype dtype;     /* this and the next three are set by packing */
  int64_t rows;
  int64_t columns;
  int64_t form;
  void *data; /* your memory, aligned to 16 bytes */
  size_t bytes;
  int64_t blocks; /* set by packing: how many are kept, for a block pattern */

  thin_dtype value_dtype; /* set by packing: THIN_I8, THIN_F8_E4M3 or THIN_I4, or else zero */
  int32_t quantizes_x;    /* set by you, for an 8-bit weight: see thin_pack_quantized */
  int64_t group_size;     /* set by you, for an int4 weight: likewise */
  int64_t experts;        /* set by you, for a stack: see thin_grouped_linear */
} thin_packed;

/* Packs a dense weight that has `packed->pattern`. -0.0 counts as zero and NaN does not. A weight without the
 * pattern gives THIN_INVALID and a message that names the first bad row and columns.
 *
 * Call it twice. With `packed->data` null it only fills in the descriptor, `bytes` included. Point `data` at
 * that many bytes, and the second call packs. The bytes of a block pattern depend on the values, so a call
 * that only plans leaves its descriptor alone. */
THIN_API thin_status thin_pack(const thin_context *context, const thin_tensor *weight, thin_packed *packed,
                               const thin_call *call);

/* Writes the dense weight, zeros included. For a quantised weight, that is its values times their scales,
 * rounded to `packed->dtype`; a `weight` of the type that thin_pack_quantized took receives the values alone.
 */
THIN_API thin_status thin_unpack(const thin_context *context, const thin_packed *packed,
                                 const thin_tensor *weight, const thin_call *call);

/* The stored form: the same on every device and in every release (docs/reference/formats.md). The comments
 * below are for 2:4. For a block pattern, `mask` is [block rows, block columns], THIN_U8, with 1 for a kept
 * block, and `values` is [kept blocks, block, block], in the mask's row-major order, with zeros past the
 * weight's edge.
 */
typedef struct thin_stored {
  size_t size;
  int64_t columns;    /* `in` of the dense weight */
  thin_tensor values; /* [out, 2 * ceil(in / 4)]: two for each group, in column order */
  thin_tensor mask;   /* [out, ceil(in / 8)], THIN_U8: a bit for each column, lowest first, two set a group */
  int64_t rows;       /* blocks only: `out` of the dense weight */
  thin_tensor scale;  /* quantised values only: as for thin_pack_quantized */
} thin_stored;

/* Writes the stored form into the tensors that `stored` names. */
THIN_API thin_status thin_export(const thin_context *context, const thin_packed *packed,
                                 const thin_stored *stored, const thin_call *call);

/* As thin_pack, or as thin_pack_quantized for quantised values, from the stored form, which is validated.
 * int4 `values` are [out, ceil(in / 4)], THIN_U8: a group's two in a byte, the first in the low bits. */
THIN_API thin_status thin_import(const thin_context *context, const thin_stored *stored, thin_packed *packed,
                                 const thin_call *call);

typedef enum thin_activation {
  THIN_IDENTITY = 0,
  THIN_RELU = 1,
  THIN_GELU = 2,
  THIN_GELU_TANH = 3,
  THIN_SILU = 4,
  THIN_SQUARED_RELU = 5,
} thin_activation;

typedef struct thin_linear_options {
  size_t size;
  const thin_tensor *bias; /* [out], of the weight's type */
  thin_activation activation;
  int32_t reserved;           /* zero */
  const thin_tensor *x_scale; /* [tokens], THIN_F32: given exactly when x is 8-bit */
} thin_linear_options;

/* y = activation(x * transpose(weight) + bias), with x [tokens, in] and y [tokens, out] of the weight's type.
 * The result is rounded once, after the activation. Pruned positions are skipped, so an Inf or NaN in x need
 * not spread as it would through a dense zero.
 *
 * The CPU may need a workspace. A GPU needs none when the rows of x are contiguous, 16-byte aligned, a
 * non-zero multiple of 8 long, and in rising order. Its plan may still ask for one if they are not a multiple
 * of 128 bytes apart. The call is then faster with it, and gives the same bits without. */
THIN_API thin_status thin_linear(const thin_context *context, const thin_tensor *x, const thin_packed *weight,
                                 const thin_tensor *y, const thin_linear_options *options,
                                 const thin_call *call);

#define THIN_MAX_PARTS 3

/* One of several 2:4 layers that read the same x. They differ in nothing but their rows. */
typedef struct thin_linear_part {
  const thin_packed *weight;
  const thin_tensor *bias; /* optional. It takes the place of the one in thin_linear_options. */
} thin_linear_part;

/* As thin_linear, for up to THIN_MAX_PARTS weights joined by rows, such as q, k and v. Their results lie side
 * by side in y. It is one product, and x is rounded once. Each weight but the last has a multiple of 64 rows.
 */
THIN_API thin_status thin_joined_linear(const thin_context *context, const thin_tensor *x,
                                        const thin_linear_part *parts, size_t count, const thin_tensor *y,
                                        const thin_linear_options *options, const thin_call *call);

/* y = activation(gate(x)) * up(x) as one product, rounded once: SwiGLU with THIN_SILU, and GEGLU with either
 * GELU. The two have the same shape. The rest is as for thin_linear. */
THIN_API thin_status thin_gated_linear(const thin_context *context, const thin_tensor *x,
                                       const thin_linear_part *gate, const thin_linear_part *up,
                                       const thin_tensor *y, const thin_linear_options *options,
                                       const thin_call *call);

/* ---- 8-bit and int4 2:4 weights ----
 *
 * An 8-bit matrix is `values`, THIN_I8 or THIN_F8_E4M3, and `scale` [rows], THIN_F32. It stands for
 * values[row, column] * scale[row]. */

/* Rounds `matrix`, which is fp32, fp16 or bf16, to 8 bits. With `largest` the greatest magnitude in a row,
 * but at least 2^-100, and `limit` 127 or 448, the row's scale is largest / limit and its values are the
 * nearest to matrix * (limit / largest), ties to even. A row of zeros has the scale 1. A row with an Inf or
 * NaN has the scale NaN and values of zero. Every device gives the same bits, and none needs a workspace. */
THIN_API thin_status thin_quantize(const thin_context *context, const thin_tensor *matrix,
                                   const thin_tensor *values, const thin_tensor *scale,
                                   const thin_call *call);

/* As thin_pack, for an 8-bit 2:4 weight. Values and scales must be finite. Set two more fields of `packed`:
 *
 * `dtype` is the type of x, y and the bias in thin_linear: fp16 or bf16, or on the CPU also fp32.
 *
 * `quantizes_x` is zero to multiply by x as it is. With 1, thin_linear rounds x to the values' type as
 * thin_quantize does, which needs a workspace, and multiplies 8 bits by 8 bits. It then also takes an x of
 * that type with `x_scale`, and a GPU needs no workspace for one whose rows are as thin_linear says, and a
 * multiple of 16 long. int8 sums are exact, which limits `in` to 262,140. fp8 needs Hopper or the CPU. On
 * Hopper, both calls then read the values to choose `form`, so keep the descriptor that the last one filled
 * in (docs/reference/eight-bit.md).
 *
 * For an int4 weight, set `group_size` to 32, 64, 128 or THIN_WHOLE_ROW, and leave `quantizes_x` zero.
 * `values` is then THIN_I8, from -8 to 7. `scale` is [out, ceil(in / group_size)] or [out, 1], of the type
 * `dtype`, in which eight times any scale is finite. A GPU rounds each value times its scale to that type, as
 * thin_unpack does, before it multiplies. The CPU does not. */
THIN_API thin_status thin_pack_quantized(const thin_context *context, const thin_tensor *values,
                                         const thin_tensor *scale, thin_packed *packed,
                                         const thin_call *call);

/* ---- Mixtures of experts ----
 *
 * A stack is the 2:4 weights of up to 4,096 experts, of one shape and any number type. To pack one, set
 * `packed->experts`, and give the weights one above the other, as a matrix [experts * out, in]. Scales, the
 * stored form and thin_unpack likewise have experts * out rows.
 *
 * A layer of experts is thin_sort_tokens, a thin_grouped_linear for each of its weights, and then
 * thin_combine_tokens. The routing stays on the device throughout, so a CUDA graph can replay it with
 * another. */

typedef struct thin_grouped_options {
  size_t size;
  const thin_tensor *bias; /* [experts, out], of the weight's type */
  thin_activation activation;

  /* With 1, an expert's first out / 2 rows are a gate and the rest are up, as in thin_gated_linear, and y has
   * out / 2 columns. That must be a multiple of 64. */
  int32_t is_gated;
  const thin_tensor *x_scale; /* as for thin_linear */
} thin_grouped_options;

/* As thin_linear, with each run of the rows of x multiplied by its own expert of a stack. `offsets`
 * [experts], THIN_I32, says where each expert's rows end. Rows of y after the last expert's get zeros. An
 * offset counts as at least the one before it, or zero, and as at most the number of rows. */
THIN_API thin_status thin_grouped_linear(const thin_context *context, const thin_tensor *x,
                                         const thin_packed *weight, const thin_tensor *offsets,
                                         const thin_tensor *y, const thin_grouped_options *options,
                                         const thin_call *call);

/* Tokens in the order of their experts. A token has one row for each of its k choices. */
typedef struct thin_sorted_tokens {
  size_t size;
  thin_tensor rows;    /* [tokens * k, in], of the type of x */
  thin_tensor offsets; /* [experts], THIN_I32, as thin_grouped_linear takes them */
  thin_tensor places;  /* [tokens, k], THIN_I32: the row of each choice */
  thin_tensor scale;   /* [tokens * k], THIN_F32: only with `x_scale` */
} thin_sorted_tokens;

/* Copies each token of x [tokens, in] to the experts that `expert_ids` [tokens, k], THIN_I32 or THIN_I64,
 * names. An expert's rows keep the tokens' order. A choice that names no expert, such as -1, has the place
 * -1, and its row comes after the last expert's. `x_scale` [tokens] is null, or holds the scales of an 8-bit
 * x. */
THIN_API thin_status thin_sort_tokens(const thin_context *context, const thin_tensor *x,
                                      const thin_tensor *x_scale, const thin_tensor *expert_ids,
                                      const thin_sorted_tokens *sorted, const thin_call *call);

/* y[token] is the sum of weights[token, j] * rows[places[token, j]], taken in fp32 in the order of j. A place
 * that is no row adds nothing. `rows` and y are both fp32, fp16 or bf16, and `weights` is any of those. */
THIN_API thin_status thin_combine_tokens(const thin_context *context, const thin_tensor *rows,
                                         const thin_tensor *places, const thin_tensor *weights,
                                         const thin_tensor *y, const thin_call *call);

/* ---- 2:4 training ----
 *
 * These choose a transposable mask, which keeps at most two values in each row and each column of every
 * aligned 4x4 tile, so that the matrix and its transpose are both 2:4. They visit a tile's values from the
 * largest magnitude down, and keep each one whose row and column have room. Ties go to the earlier row or
 * column, and NaN counts as largest. The mask is the same on every device, and a matrix that already has the
 * pattern loses nothing. Any shape works, and neither call needs a workspace. */

typedef struct thin_training_options {
  size_t size;
  thin_dtype dtype; /* fp16 or bf16, to round an fp32 matrix first, as a GPU must. Default: no rounding. */

  /* 1 keeps the two largest of each four along a row, as thin_prune does, so that no row depends on another.
   * There is then no `transposed`. Default: the transposable mask. */
  int32_t is_by_rows;
} thin_training_options;

/* Reads a dense matrix once, prunes it, and packs it for thin_linear. `transposed`, unless null, receives the
 * transpose of the same pruned matrix. Call it twice, as you would thin_pack: while neither descriptor has
 * `data`, it only fills them in. Unlike thin_pack it never waits. */
THIN_API thin_status thin_prune_and_pack(const thin_context *context, const thin_tensor *matrix,
                                         thin_packed *packed, thin_packed *transposed,
                                         const thin_training_options *options, const thin_call *call);

/* gradient += strength * matrix, wherever thin_prune_and_pack with the same options would prune (SR-STE). The
 * two have the same shape and type. Rounding affects only the mask. */
THIN_API thin_status thin_decay_pruned(const thin_context *context, const thin_tensor *matrix, float strength,
                                       const thin_tensor *gradient, const thin_training_options *options,
                                       const thin_call *call);

/* ---- 2:4 inputs ----
 *
 * The weight is dense, and each token drops half of its inputs. This is made for hundreds of tokens or more.
 */

typedef struct thin_sparse_input_options {
  size_t size;
  const thin_tensor *bias;         /* [out], of x's type */
  const thin_tensor *importance;   /* [in], THIN_F32 */
  const thin_tensor *gate;         /* of x's shape and type */
  const thin_tensor *weight_scale; /* [out], THIN_F32: given exactly when the weight is fp8 */
  thin_activation input_activation;

  /* 1 leaves fp8 sums in Hopper's tensor cores, which keep 14 bits. That is faster, but errs by several
   * percent where thousands of products share a sign. Default: they move to fp32 every 128 columns. */
  int32_t fast_accumulation;
} thin_sparse_input_options;

/* y = prune(input) * transpose(weight) + bias, with x [tokens, in], weight [out, in] and y [tokens, out]. All
 * three are fp16 or bf16, or on the CPU also fp32. No token's result depends on another token.
 *
 * The input is input_activation(x), or with a gate input_activation(gate) * x, rounded once to x's type. It
 * is pruned to 2:4 as by thin_prune, with `importance` as the column scales.
 *
 * On Hopper and the CPU, the weight may instead be THIN_F8_E4M3. The pruned tokens are then rounded as by
 * thin_quantize, and on Hopper `in` is at most 57,344.
 *
 * The call needs a workspace, of about nine bits for each element of a 16-bit x. A GPU also copies into it
 * any of x, the gate and the weight whose rows are not contiguous and in whole, aligned pieces of 16 bytes.
 */
THIN_API thin_status thin_sparse_input_linear(const thin_context *context, const thin_tensor *x,
                                              const thin_tensor *weight, const thin_tensor *y,
                                              const thin_sparse_input_options *options,
                                              const thin_call *call);

/* ---- Sparse activations ----
 *
 * The weights are dense, and only the rows that a call needs are read. All floating-point operands of a call
 * have one type: fp32, fp16 or bf16. Any strides work. Full speed needs contiguous weight rows and, on a GPU,
 * rows of the weights and of x that start on, and are a multiple of, 16 bytes. A row that no token needs has
 * no effect, whatever it holds. These kernels are made for up to a few dozen tokens. */

/* Which neurons take part, the same for every token. They may come in any order, and a repeated one counts
 * twice. On the CPU, an index or count out of range gives THIN_INVALID. A GPU cannot report one without a
 * wait: it reads nothing for it, and writes NaN to every output that it would have reached. */
typedef struct thin_selection {
  size_t size;
  const thin_tensor *indices; /* [length], THIN_I32 or THIN_I64 */

  /* Optional: [1], THIN_I32 or THIN_I64. Only this many of the indices, from the first, are used. It is read
   * on the device, so one CUDA graph serves a selection that changes. */
  const thin_tensor *count;
} thin_selection;

typedef struct thin_select_options {
  size_t size;
  const float *threshold; /* in host memory. Only scores above it pass. Default: all pass. */
  int32_t is_signed;      /* non-zero compares the scores themselves. Default: their magnitudes. */
  int32_t reserved;       /* zero */
} thin_select_options;

/* Writes the selection's tensors from `scores` [tokens, neurons], where a neuron scores its highest over the
 * tokens. If more pass than the indices hold, the highest are kept, so `length` is the k of top-k. Ties keep
 * the earlier neuron, and NaN counts as highest. Indices come in rising order, and unused ones are -1. */
THIN_API thin_status thin_select(const thin_context *context, const thin_tensor *scores,
                                 const thin_selection *selection, const thin_select_options *options,
                                 const thin_call *call);

typedef struct thin_gather_options {
  size_t size;
  const thin_tensor *bias;
  thin_activation activation;
  int32_t reserved; /* zero */
} thin_gather_options;

/* y = activation(x * transpose(weight[indices]) + bias[indices]), with x [tokens, hidden], weight [neurons,
 * hidden], bias [neurons] and y [tokens, length]. Columns of y past the count are zero. */
THIN_API thin_status thin_gather_gemv(const thin_context *context, const thin_tensor *x,
                                      const thin_tensor *weight, const thin_selection *selection,
                                      const thin_tensor *y, const thin_gather_options *options,
                                      const thin_call *call);

/* y = activation(x * weight[indices] + bias), with x [tokens, length], weight [neurons, hidden], bias
 * [hidden] and y [tokens, hidden]. Columns of x past the count have no effect. */
THIN_API thin_status thin_gather_transposed_gemv(const thin_context *context, const thin_tensor *x,
                                                 const thin_tensor *weight, const thin_selection *selection,
                                                 const thin_tensor *y, const thin_gather_options *options,
                                                 const thin_call *call);

/* y = activation(m * transpose(weight) + bias), where m is x with zero for every magnitude up to `threshold`
 * (TEAL). x is [tokens, in], weight [out, in], bias [out] and y [tokens, out]. Each token has its own mask.
 * It is columns of the weight that are skipped, so store it column-major: strides {1, out}. */
THIN_API thin_status thin_threshold_linear(const thin_context *context, const thin_tensor *x,
                                           const thin_tensor *weight, float threshold, const thin_tensor *y,
                                           const thin_gather_options *options, const thin_call *call);

/* An MLP from x [tokens, hidden] to y [tokens, hidden]: y = h * down_t + down_bias. With a gate, h is
 * activation(x * transpose(gate) + gate_bias) times (x * transpose(up) + up_bias). Without one, it is
 * activation(x * transpose(up) + up_bias). h is rounded to the operands' type. */
typedef struct thin_mlp {
  size_t size;
  const thin_tensor *gate, *up, *down_t;  /* [neurons, hidden] each; the gate is optional */
  const thin_tensor *gate_bias, *up_bias; /* [neurons], optional */
  const thin_tensor *down_bias;           /* [hidden], optional */
  thin_activation activation;
  int32_t reserved; /* zero */
} thin_mlp;

/* The MLP of the selected neurons alone. Like the next, it takes two launches and a workspace. */
THIN_API thin_status thin_gather_mlp(const thin_context *context, const thin_tensor *x, const thin_mlp *mlp,
                                     const thin_selection *selection, const thin_tensor *y,
                                     const thin_call *call);

/* The MLP in which each token keeps the neurons whose activation exceeds `threshold` in magnitude (CATS). The
 * matrix that feeds the activation is read whole, and the others only where some token passes. */
THIN_API thin_status thin_threshold_mlp(const thin_context *context, const thin_tensor *x,
                                        const thin_mlp *mlp, float threshold, const thin_tensor *y,
                                        const thin_call *call);

/* ---- Block-sparse tensors ----
 *
 * A layout says which square blocks of a [batch, heads, M, N] tensor exist. The tensor is packed as [batch,
 * slots, block, block], with its blocks in rising (head, row, column) order. `slots` is the layout's
 * capacity, times the number of heads if they all share a layout of one head. Slots that the layout leaves
 * over are not read, and are written as zero. The operands of a call have one type, fp32, fp16 or bf16, and
 * any strides. */

/* The index of the blocks, by row and by column. Its bytes are private, so store the mask instead. */
typedef struct thin_layout {
  size_t size;
  int64_t block;    /* set by you: 16, 32, 64 or 128 */
  int64_t capacity; /* set by you: at least the number of blocks in any batch entry, over all its heads */
  int64_t shape[4]; /* set by building: the mask's */
  void *data;       /* your memory, aligned to 16 bytes */
  size_t bytes;
} thin_layout;

/* Builds a layout from `mask` [batch, heads, block rows, block columns], THIN_U8, where non-zero keeps a
 * block. A batch or heads of 1 serves any number. There may be 1 to 65,536 block rows, and as many columns.
 *
 * Call it twice, like thin_pack. It does not wait, so a CUDA graph can rebuild a layout from a new mask. A
 * mask with more blocks than the capacity gives THIN_INVALID on the CPU. A GPU cannot report that without a
 * wait: whatever is computed for such a batch entry is NaN. */
THIN_API thin_status thin_layout_build(const thin_context *context, const thin_tensor *mask,
                                       thin_layout *layout, const thin_call *call);

/* The same from BSR arrays, with memory only for the blocks. Set `layout->shape` too. The block rows of all
 * batch entries and heads follow one another: row r keeps columns[starts[r]] up to columns[starts[r + 1] -
 * 1], which rise. Both are THIN_I32 or THIN_I64. The CPU refuses arrays that break these rules. A GPU builds
 * some layout from them, and touches no foreign memory. */
THIN_API thin_status thin_layout_from_bsr(const thin_context *context, const thin_tensor *starts,
                                          const thin_tensor *columns, thin_layout *layout,
                                          const thin_call *call);

/* The letters say whether c, a and b are sparse or dense. */
typedef enum thin_block_mode {
  THIN_SDD = 1,
  THIN_DSD = 2,
  THIN_DDS = 3,
} thin_block_mode;

typedef struct thin_block_matmul_options {
  size_t size;
  int32_t transpose_a; /* non-zero multiplies by the transpose. The layout describes a tensor as stored. */
  int32_t transpose_b;
} thin_block_matmul_options;

/* c = a * b for each batch entry and head. Dense operands are [batch, heads, rows, columns]. Their sizes that
 * the layout covers are whole blocks, and the remaining size is free. Absent blocks are skipped, so an Inf or
 * NaN does not spread through them. The gradients are products too:
 *
 *            of a                   of b
 *   sdd      dsd(dc, b transposed)  dds(a transposed, dc)
 *   dsd      sdd(dc, b transposed)  dsd(a transposed, dc)
 *   dds      dds(dc, b transposed)  sdd(a transposed, dc) */
THIN_API thin_status thin_block_matmul(const thin_context *context, const thin_layout *layout,
                                       thin_block_mode mode, const thin_tensor *a, const thin_tensor *b,
                                       const thin_tensor *c, const thin_block_matmul_options *options,
                                       const thin_call *call);

/* A mask of any floating-point type is added to the scores. One of THIN_U8 hides a score where it is zero. */
typedef struct thin_block_softmax_options {
  size_t size;
  const float *scale;                  /* in host memory. Default: 1. */
  const thin_tensor *bias;             /* a mask [batch, heads, M, N] */
  const thin_tensor *key_padding_mask; /* [batch, N] */
  const thin_tensor *attention_mask;   /* [M, N] */
  int32_t is_causal;                   /* non-zero hides the columns after a row's own number */
  int32_t reserved;                    /* zero */
} thin_block_softmax_options;

/* y = softmax(scale * x + masks) along each row's stored blocks, however many. A row with nothing visible
 * becomes zeros. x and y are packed, and may be the very same view. */
THIN_API thin_status thin_block_softmax(const thin_context *context, const thin_layout *layout,
                                        const thin_tensor *x, const thin_tensor *y,
                                        const thin_block_softmax_options *options, const thin_call *call);

/* The gradient of x, from y and its gradient. Of the options, only the scale counts. dx may be the very same
 * view as dy. */
THIN_API thin_status thin_block_softmax_backward(const thin_context *context, const thin_layout *layout,
                                                 const thin_tensor *y, const thin_tensor *dy,
                                                 const thin_tensor *dx,
                                                 const thin_block_softmax_options *options,
                                                 const thin_call *call);

/* ---- Block-sparse attention ----
 *
 * q and o are [batch, heads, queries, size], and k and v are [batch, key heads, keys, size], with any
 * strides. Each key head serves the same number of adjacent heads. The size is a multiple of 8, up to 256.
 * The type is fp16 or bf16, or on the CPU also fp32. The layout has ceil(queries / block) rows and ceil(keys
 * / block) columns, and its heads are those of q. Blocks that it leaves out are never read. */

typedef struct thin_attention_options {
  size_t size;
  const float *scale;                  /* in host memory; positive. Default: 1 / sqrt(size). */
  const thin_tensor *key_padding_mask; /* [batch, keys], THIN_U8: zero hides a key */
  int32_t is_causal;                   /* non-zero lets query i see only the keys up to i + diagonal */
  int32_t reserved;                    /* zero */
  const int64_t *diagonal; /* in host memory. Default: keys - queries, so the last query sees the last key. */
} thin_attention_options;

/* o = softmax(scale * q * transpose(k)) * v over the keys that each query sees, without storing the scores.
 * `lse`, unless null, is [batch, heads, queries], THIN_F32, and receives the natural logarithm of each
 * softmax's denominator. A query that sees nothing gets zeros, and an lse of -infinity. */
THIN_API thin_status thin_attention(const thin_context *context, const thin_layout *layout,
                                    const thin_tensor *q, const thin_tensor *k, const thin_tensor *v,
                                    const thin_tensor *o, const thin_tensor *lse,
                                    const thin_attention_options *options, const thin_call *call);

/* Each has the shape and type of the tensor that it is the gradient of. */
typedef struct thin_attention_gradients {
  size_t size;
  const thin_tensor *o, *lse;   /* read; lse is optional */
  const thin_tensor *q, *k, *v; /* written; q may be null, and so may k and v together */
} thin_attention_gradients;

/* Takes the operands, results and options of thin_attention. Like every other call, it is deterministic. */
THIN_API thin_status thin_attention_backward(const thin_context *context, const thin_layout *layout,
                                             const thin_tensor *q, const thin_tensor *k, const thin_tensor *v,
                                             const thin_tensor *o, const thin_tensor *lse,
                                             const thin_attention_gradients *gradients,
                                             const thin_attention_options *options, const thin_call *call);

/* ---- Choosing attention's blocks ----
 *
 * These take the operands and options of thin_attention, and a `mask` [batch, heads, block rows, block
 * columns], THIN_U8, in which non-zero keeps a block. To attend with no pattern, call thin_select_blocks,
 * thin_layout_build, thin_attention and, if you like, thin_fill_blocks. A layout with room for every visible
 * block cannot overflow. */

typedef enum thin_budget {
  THIN_BY_MASS = 1,  /* each block row keeps `amount` of its predicted attention, from 0 to 1 */
  THIN_BY_SHARE = 2, /* each block row keeps `amount` of its visible blocks, rounded up */
  THIN_BY_ERROR = 3, /* each head keeps what its estimated error needs to stay under `amount`, even all */
} thin_budget;

typedef struct thin_block_choice {
  size_t size;
  int64_t block; /* 16, 32, 64 or 128 */
  thin_budget budget;
  int32_t is_filled; /* non-zero estimates the error that remains after thin_fill_blocks */
  double amount;
  const thin_tensor *always;             /* optional, like `mask`: blocks to keep whatever their scores */
  const thin_tensor *query_padding_mask; /* optional, [batch, queries], THIN_U8: zero ignores a query */

  /* Optional results, [batch, heads], THIN_F32: the share of the visible blocks that is kept, and the
   * estimate of the Frobenius norm of o's error, over that of the exact o. */
  const thin_tensor *kept, *error;
} thin_block_choice;

/* Writes `mask`. A block's score is the attention that its keys get from the mean of its queries. Each row
 * keeps its best blocks, and in any case its first, those on the diagonal and their two neighbours. A block
 * with no visible key is never kept. Under the causal rule a row's choice depends on all its queries, later
 * ones included, so it is not fit for training.
 *
 * Errors are estimated on 256 queries of each head, which attend to every key. `v` may be null unless the
 * budget or the results need that estimate. */
THIN_API thin_status thin_select_blocks(const thin_context *context, const thin_tensor *q,
                                        const thin_tensor *k, const thin_tensor *v,
                                        const thin_block_choice *choice, const thin_tensor *mask,
                                        const thin_attention_options *options, const thin_call *call);

/* Updates thin_attention's `o` and `lse` in place, as if each key of a dropped block were that block's mean
 * key, with its mean value. A block that the causal rule cuts gets no such stand-in. */
THIN_API thin_status thin_fill_blocks(const thin_context *context, const thin_tensor *mask, int64_t block,
                                      const thin_tensor *q, const thin_tensor *k, const thin_tensor *v,
                                      const thin_tensor *o, const thin_tensor *lse,
                                      const thin_attention_options *options, const thin_call *call);

#ifdef __cplusplus
}
#endif

#endif
