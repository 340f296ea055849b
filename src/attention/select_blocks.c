/* thin_select_blocks and thin_fill_blocks: check, choose, launch. */
#include <inttypes.h>
#include <math.h>

#include "attention/attention.h"
#include "attention/operands.h"
#include "attention/selection.h"
#include "core/dtype.h"
#include "core/layout.h"
#include "core/status.h"
#include "core/tensor.h"
#include "cpu/cpu.h"

DECLARE_VECTOR_KERNELS(selection);

/* Fastest first. Each kernel serves both calls. */
static const kernel *const files[] = {gpu_selection, VECTOR_VARIANTS(selection), NULL};

const kernel_table attention_select_table = {"attention_select", files},
                   attention_fill_table = {"attention_fill", files};

/* What both calls read. `shape` receives the mask's. */
static thin_status describe(selection_problem *s, operand_list *list, int64_t shape[4], int64_t block,
                            const thin_tensor *q, const thin_tensor *k, const thin_tensor *v,
                            const thin_attention_options *options) {
  TRY(check_tensor(q, "q", 4, DTYPES_FLOAT));
  TRY(check_tensor(k, "k", 4, DTYPES_FLOAT));
  thin_layout sizes = {.block = block, .shape = {1, 1, 1, 1}};
  TRY(check_layout_sizes(&sizes));
  shape[0] = q->shape[0];
  shape[1] = q->shape[1];
  shape[2] = sizes.shape[2] = divide_up(q->shape[2], block);
  shape[3] = sizes.shape[3] = divide_up(k->shape[2], block);
  TRY(check_layout_sizes(&sizes));
  s->attention.layout =
      (layout_view){.batch = 1, .heads = 1, .lengths = {(int)shape[2], (int)shape[3]}, .block = (int)block};
  return describe_attention(&s->attention, list, q, k, v, options);
}

static thin_status check_mask(const thin_tensor *mask, const char *name, const int64_t *shape) {
  TRY(check_tensor(mask, name, 4, DTYPE_BIT(THIN_U8)));
  if (memcmp(mask->shape, shape, sizeof mask->shape) == 0) return THIN_OK;
  return FAIL(THIN_INVALID,
              "%s has the wrong shape; expected [%" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64 "]", name,
              shape[0], shape[1], shape[2], shape[3]);
}

static thin_status check_budget(const thin_block_choice *choice) {
  if (choice->budget < THIN_BY_MASS || choice->budget > THIN_BY_ERROR)
    return FAIL(THIN_INVALID, "the budget is %d, which is no thin_budget", (int)choice->budget);
  if (choice->amount >= 0 && choice->amount <= 1) return THIN_OK;
  static const char *const names[] = {"mass", "share to keep", "error"};
  return FAIL(THIN_INVALID, "the %s is %g; expected 0 to 1", names[choice->budget - THIN_BY_MASS],
              choice->amount);
}

thin_status thin_select_blocks(const thin_context *context, const thin_tensor *q, const thin_tensor *k,
                               const thin_tensor *v, const thin_block_choice *choice, const thin_tensor *mask,
                               const thin_attention_options *options, const thin_call *call) {
  TRY(check_context(context));
  if (!choice) return FAIL(THIN_INVALID, "choice is null");
  thin_block_choice wanted;
  thin_attention_options settings;
  TRY(READ_STRUCT(&wanted, choice));
  TRY(READ_STRUCT(&settings, options));
  TRY(check_budget(&wanted));
  const bool estimates = wanted.budget == THIN_BY_ERROR || wanted.error;
  if (estimates && !v) return FAIL(THIN_INVALID, "v is null, and an estimate of the error needs it");

  selection_problem s = {
      .budget = wanted.budget, .amount = (float)wanted.amount, .is_filled = estimates && wanted.is_filled};
  operand_list list = {0};
  int64_t shape[4];
  TRY(describe(&s, &list, shape, wanted.block, q, k, estimates ? v : NULL, options));
  const int queries = s.attention.lengths[BY_ROW];
  s.offset = settings.is_causal ? s.attention.diagonal : s.attention.lengths[BY_COLUMN] - queries;
  s.probes = estimates ? (int32_t)smaller(queries, MOST_PROBES) : 0;
  if (wanted.query_padding_mask)
    TRY(add_input(&list, &s.query_mask, wanted.query_padding_mask, "query_padding_mask", THIN_U8, 2,
                  (int64_t[]){shape[0], queries}));
  if (wanted.always) {
    TRY(check_mask(wanted.always, "always", shape));
    TRY(add_input(&list, &s.always, wanted.always, "always", THIN_U8, 4, shape));
  }
  TRY(check_mask(mask, "mask", shape));
  TRY(add_output(&list, &s.mask, mask, "mask", THIN_U8, 4, shape));
  if (wanted.kept) {
    TRY(check_matrix(wanted.kept, "kept", THIN_F32, shape[0], shape[1]));
    TRY(add_output(&list, &s.kept, wanted.kept, "kept", THIN_F32, 2, shape));
  }
  if (wanted.error) {
    TRY(check_matrix(wanted.error, "error", THIN_F32, shape[0], shape[1]));
    TRY(add_output(&list, &s.error, wanted.error, "error", THIN_F32, 2, shape));
  }
  return dispatch(&attention_select_table, context, q->dtype, tensor_is_empty(q) ? NULL : &s, call);
}

thin_status thin_fill_blocks(const thin_context *context, const thin_tensor *mask, int64_t block,
                             const thin_tensor *q, const thin_tensor *k, const thin_tensor *v,
                             const thin_tensor *o, const thin_tensor *lse,
                             const thin_attention_options *options, const thin_call *call) {
  TRY(check_context(context));
  if (!v) return FAIL(THIN_INVALID, "v is null");
  selection_problem s = {.is_filled = true};
  operand_list list = {0};
  int64_t shape[4];
  TRY(describe(&s, &list, shape, block, q, k, v, options));
  TRY(check_mask(mask, "mask", shape));
  TRY(add_input(&list, &s.mask, mask, "mask", THIN_U8, 4, shape));
  TRY(add_output(&list, &s.attention.o, o, "o", q->dtype, 4, q->shape));
  TRY(add_output(&list, &s.attention.lse, lse, "lse", THIN_F32, 3, q->shape));
  return dispatch(&attention_fill_table, context, q->dtype, tensor_is_empty(q) ? NULL : &s, call);
}
