/* Getting the operands of a GPU linear kernel ready. */
#include "two_four/gpu/launch.h"

static uint32_t in_both_halves(uint32_t bits) { return bits * 0x10001; }

/* An fp8 value only has to move to the low end of the exponent, and be multiplied by the difference in bias.
 *
 * Small bit patterns count in equal steps, so an int8 magnitude m with a one behind it is 2m + 1 such steps.
 * Scaled to +-(2m + 1) / 64, and less 1 / 64, that is the value over 32. */
static widening widening_for(thin_dtype value_dtype, thin_dtype dtype) {
  bool is_bf16 = dtype == THIN_BF16, is_fp8 = value_dtype == THIN_F8_E4M3;
  uint16_t (*encode)(float) = is_bf16 ? float_to_bf16 : float_to_f16;
  uint32_t shift = (is_fp8 ? 16U : 2U) * (is_bf16 ? 1 : 8);
  float largest_power = is_bf16 ? 0x1p127F : 0x1p15F;
  return (widening){.shift = shift,
                    .keep = in_both_halves(0x8000 | 0x7F * shift),
                    .set = is_fp8 ? 0 : in_both_halves(shift / 2),
                    .times = in_both_halves(encode(is_fp8 ? largest_power / 128 : largest_power)),
                    .plus = is_fp8 ? 0 : in_both_halves(encode(-1.0F / 64)),
                    .unit = is_fp8 ? 1 : 32};
}

/* A nibble goes into the last bits of a power of two whose last bit counts one. */
static void describe_int4(const linear_problem *p, linear_params *params) {
  uint16_t (*encode)(float) = p->dtype == THIN_BF16 ? float_to_bf16 : float_to_f16;
  const float power = p->dtype == THIN_BF16 ? 128 : 1024;
  params->widen = (widening){.keep = in_both_halves(15),
                             .set = in_both_halves(encode(power)),
                             .times = in_both_halves(encode(1)),
                             .plus = in_both_halves(encode(-power - 8))};
  params->quarter_bytes = (int)w4_quarter_bytes(p->group_size);
  for (int at = 0; at < 4; at++)
    params->scales_at[at] = W4_SCALES_AT + 32 * at / (int)w4_scale_columns(p->group_size) * W4_SCALE_BYTES;
}

static void describe_parts(const linear_problem *p, linear_params *params) {
  for (int at = 0, first_row = 0; at < THIN_MAX_PARTS; at++) {
    const linear_part *part = &p->parts[at];
    params->parts[at] = (part_params){part->weight,
                                      part->scale,
                                      part->bias.data,
                                      part->bias.strides[0],
                                      part->rows ? first_row : INT32_MAX,
                                      (int)part->rows,
                                      p->expert_bytes,
                                      p->expert_bias_stride};
    params->has_bias |= part->bias.data != NULL;
    first_row += (int)part->rows;
  }
}

size_t gpu_linear_workspace(const kernel_job *job) {
  const linear_problem *p = job->problem;
  return p->quantizes_x ? rounded_x_bytes(job) : cuda_aligned_copy_bytes(&p->x);
}

thin_status gpu_linear_prepare(const kernel_job *job, linear_params *params, thin_tensor *x) {
  linear_problem p;
  TRY(with_rounded_x(job, &p));
  if (p.quantizes_x) {
    *x = thin_matrix(p.x.data, THIN_F16, p.tokens, p.x.shape[1] / 2);
    x->strides[0] = p.x.strides[0] / 2;
  } else {
    TRY(cuda_align_rows(job, &p.x, x));
  }
  *params = (linear_params){.x = x->data,
                            .y = p.y.data,
                            .x_token_stride = p.tokens > 1 ? x->strides[0] : 0,
                            .y_token_stride = p.y.strides[0],
                            .y_row_stride = p.y.strides[1],
                            .tokens = (int)p.tokens,
                            .rows = (int)p.rows,
                            .x_columns = (int)x->shape[1],
                            .y_columns = (int)p.y.shape[1],
                            .steps = (int)gpu_linear_steps(&p),
                            .activation = p.activation,
                            .is_gated = p.is_gated,
                            .y_is_aligned = cuda_can_map(&p.y),
                            .is_bf16 = p.dtype == THIN_BF16,
                            .x_scale = p.x_scale.data,
                            .x_scale_stride = p.x_scale.strides[0]};
  describe_parts(&p, params);
  if (p.form == FORM_W8_SLABS) params->widen = widening_for(p.value_dtype, p.dtype);
  if (p.form == FORM_W4_SLABS) describe_int4(&p, params);
  return THIN_OK;
}

/* The share of the peak bandwidth that the kernels reach. */
COST_TERMS two_four_memory_efficiency = 0.951;

double gpu_linear_memory_cost(const kernel_job *job) {
  const linear_problem *p = job->problem;
  double weight = (double)(p->group_size ? int4_bytes(p->form, p->rows, p->columns, p->group_size, 2)
                                         : units_bytes(p->form, p->rows, p->columns, 0));
  return (weight + (double)p->tokens * (double)(2 * p->y.shape[1] + (p->quantizes_x ? 1 : 2) * p->columns)) /
         (two_four_memory_efficiency * job->context->cuda->bytes_per_us);
}

/* Each byte, for an SM whose neighbours are busy too. */
COST_TERMS crowded_byte = 1.28e-05;

double gpu_linear_crowding_cost(double waves, double bytes, int64_t readers) {
  return crowded_byte * bytes * fmin(2 * waves, 1) / (double)readers;
}
