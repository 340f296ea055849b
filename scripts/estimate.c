/* Gives fit_costs.py the cost models' estimates for a GPU that need not be here. Calls go through the public
 * functions, with addresses that are never read, to a context that asks a kernel for its cost in place of
 * launching it. */
#include <math.h>

#include "core/kernel.h"
#include "cuda/host/device.h"

enum { INT4_GROUP_SIZE = 128 }; /* as in the benchmark */

typedef enum { LINEAR, SDD, GATED_MLP } operation;

/* fit_costs.py has the same two structs. */
typedef struct {
  int32_t major, minor, shared_bytes, l2_bytes, cluster_slots[MAX_CLUSTER];
  double bytes_per_us;
} card;

typedef struct {
  const card *gpu;
  const char *kernel;
  int64_t operation, pattern, dtype, value_dtype, quantizes_x, x_is_8_bit, experts, out, in, tokens;
  double density, us;
} request;

static double total;

static thin_status add_cost(const kernel *row, const kernel_job *job) {
  if (row->cost) total += row->cost(job);
  return THIN_OK;
}

static void *address(uintptr_t index) { return (void *)(index << 40); }  // NOLINT(performance-no-int-to-ptr)

static thin_tensor planes(int index, thin_dtype dtype, int64_t count, int64_t rows, int64_t columns) {
  return (thin_tensor){address(index), dtype, 4, {1, count, rows, columns}, {0, rows * columns, columns, 1}};
}

static int64_t kept_blocks(const request *r) {
  return llround(r->density * (double)(divide_up(r->out, r->pattern) * divide_up(r->in, r->pattern)));
}

static thin_status linear(const thin_context *context, const request *r, const thin_call *call) {
  const bool is_int4 = r->value_dtype == THIN_I4;
  const thin_dtype value_dtype = is_int4 ? THIN_I8 : r->value_dtype;
  const int64_t rows = larger(r->experts, 1) * r->out;
  thin_tensor values = thin_matrix(address(1), value_dtype ? value_dtype : r->dtype, rows, r->in),
              scale = is_int4 ? thin_matrix(address(2), r->dtype, rows, divide_up(r->in, INT4_GROUP_SIZE))
                              : thin_vector(address(2), THIN_F32, rows),
              x_scale = thin_vector(address(3), THIN_F32, r->tokens),
              x = thin_matrix(address(4), r->x_is_8_bit ? r->value_dtype : r->dtype, r->tokens, r->in),
              y = thin_matrix(address(5), r->dtype, r->tokens, r->out);
  thin_packed weight = {sizeof weight,
                        r->pattern,
                        r->dtype,
                        .quantizes_x = (int32_t)r->quantizes_x,
                        .group_size = is_int4 ? INT4_GROUP_SIZE : 0,
                        .experts = r->experts};
  TRY(r->value_dtype ? thin_pack_quantized(context, &values, &scale, &weight, NULL)
                     : thin_pack(context, &values, &weight, NULL));
  if (r->pattern != THIN_2_4) weight.blocks = kept_blocks(r); /* no kernel ran to count them */
  weight.data = address(6);
  weight.bytes = (uintptr_t)address(1);
  total = 0;
  thin_linear_options options = {sizeof options, .x_scale = r->x_is_8_bit ? &x_scale : NULL};
  if (!r->experts) return thin_linear(context, &x, &weight, &y, &options, call);
  const thin_tensor offsets = thin_vector(address(7), THIN_I32, r->experts);
  const thin_grouped_options grouped = {sizeof grouped, .x_scale = options.x_scale};
  return thin_grouped_linear(context, &x, &weight, &offsets, &y, &grouped, call);
}

static thin_status sdd(const thin_context *context, const request *r, const thin_call *call) {
  thin_tensor mask = planes(1, THIN_U8, 1, r->out / r->pattern, r->in / r->pattern),
              a = planes(2, r->dtype, 1, r->out, r->tokens), b = planes(3, r->dtype, 1, r->tokens, r->in),
              c = planes(4, r->dtype, kept_blocks(r), r->pattern, r->pattern);
  thin_layout layout = {sizeof layout, r->pattern, .capacity = kept_blocks(r)};
  TRY(thin_layout_build(context, &mask, &layout, NULL));
  layout.data = address(5);
  return thin_block_matmul(context, &layout, THIN_SDD, &a, &b, &c, NULL, call);
}

static thin_status gated_mlp(const thin_context *context, const request *r, const thin_call *call) {
  thin_tensor x = thin_matrix(address(1), r->dtype, r->tokens, r->in),
              y = thin_matrix(address(2), r->dtype, r->tokens, r->in),
              weight = thin_matrix(address(3), r->dtype, r->out, r->in),
              indices = thin_vector(address(4), THIN_I32, llround(r->density * (double)r->out));
  thin_mlp mlp = {sizeof mlp, &weight, &weight, &weight, .activation = THIN_SILU};
  return thin_gather_mlp(context, &x, &mlp, &(thin_selection){sizeof(thin_selection), .indices = &indices},
                         &y, call);
}

/* Fills in each request's `us`. */
THIN_API thin_status estimate(request *requests, int64_t count) {
  for (request *r = requests; r < requests + count; r++) {
    const card *gpu = r->gpu;
    cuda_device device = {.major = gpu->major,
                          .minor = gpu->minor,
                          .sm_count = gpu->cluster_slots[0],
                          .shared_bytes = gpu->shared_bytes,
                          .l2_bytes = gpu->l2_bytes,
                          .bytes_per_us = gpu->bytes_per_us};
    for (int size = 1; size <= MAX_CLUSTER; size++) device.cluster_slots[size] = gpu->cluster_slots[size - 1];
    thin_context context = {1U << TARGET_SM80 | (unsigned)(gpu->major == 9) << TARGET_SM90,
                            "the measured GPU", .cuda = &device, .launch = add_cost};
    thin_call call = {sizeof call, .workspace = address(8), .workspace_bytes = SIZE_MAX, .kernel = r->kernel};
    total = 0;
    TRY((r->operation == LINEAR ? linear : r->operation == SDD ? sdd : gated_mlp)(&context, r, &call));
    r->us = total;
  }
  return THIN_OK;
}
