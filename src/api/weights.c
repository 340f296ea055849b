/* The calls on sparse weights. Each reads its structs, and goes to the family that owns its pattern. */
#include "block/weights.h"
#include "core/dtype.h"
#include "core/status.h"
#include "core/tensor.h"
#include "prune/prune.h"
#include "two_four/weights.h"

static bool is_block_pattern(thin_pattern pattern) {
  return pattern == THIN_BLOCK16 || pattern == THIN_BLOCK32 || pattern == THIN_BLOCK64 ||
         pattern == THIN_BLOCK128;
}

#define OF_FAMILY(pattern, verb) \
  (is_block_pattern(pattern) ? block_##verb##_weight : two_four_##verb##_weight)

static thin_status read_stored(const thin_stored *stored, thin_stored *own) {
  return stored ? READ_STRUCT(own, stored) : FAIL(THIN_INVALID, "stored is null");
}

thin_status thin_prune(const thin_context *context, const thin_tensor *weight, const thin_tensor *pruned,
                       const thin_prune_options *options, const thin_call *call) {
  thin_prune_options settings;
  TRY(READ_STRUCT(&settings, options));
  TRY(check_context(context));
  TRY(check_tensor(weight, "weight", 2, DTYPES_FLOAT));
  TRY(check_matrix(pruned, "pruned", weight->dtype, weight->shape[0], weight->shape[1]));
  TRY(check_writable(pruned, "pruned"));
  if (!tensors_are_the_same(weight, pruned)) TRY(check_apart(pruned, "pruned", weight, "weight"));
  if (needs_scores(&settings)) return prune_by_score(context, weight, pruned, &settings, call);
  return OF_FAMILY(settings.pattern, prune)(context, weight, pruned, &settings, call);
}

thin_status thin_pack(const thin_context *context, const thin_tensor *weight, thin_packed *packed,
                      const thin_call *call) {
  thin_packed own;
  TRY(read_descriptor(context, packed, "packed", &own));
  TRY(check_tensor(weight, "weight", 2, DTYPES_FLOAT));
  TRY(OF_FAMILY(own.pattern, pack)(context, weight, &own, call));
  WRITE_STRUCT(packed, &own);
  return THIN_OK;
}

thin_status thin_unpack(const thin_context *context, const thin_packed *packed, const thin_tensor *weight,
                        const thin_call *call) {
  thin_packed own;
  TRY(read_descriptor(context, packed, "packed", &own));
  return OF_FAMILY(own.pattern, unpack)(context, &own, weight, call);
}

thin_status thin_export(const thin_context *context, const thin_packed *packed, const thin_stored *stored,
                        const thin_call *call) {
  thin_packed own;
  thin_stored to;
  TRY(read_descriptor(context, packed, "packed", &own));
  TRY(read_stored(stored, &to));
  return OF_FAMILY(own.pattern, export)(context, &own, &to, call);
}

thin_status thin_import(const thin_context *context, const thin_stored *stored, thin_packed *packed,
                        const thin_call *call) {
  thin_packed own;
  thin_stored from;
  TRY(read_descriptor(context, packed, "packed", &own));
  TRY(read_stored(stored, &from));
  TRY(OF_FAMILY(own.pattern, import)(context, &from, &own, call));
  WRITE_STRUCT(packed, &own);
  return THIN_OK;
}

thin_status thin_linear(const thin_context *context, const thin_tensor *x, const thin_packed *weight,
                        const thin_tensor *y, const thin_linear_options *options, const thin_call *call) {
  thin_packed own;
  TRY(read_descriptor(context, weight, "weight", &own));
  return OF_FAMILY(own.pattern, linear)(context, x, &own, y, options, call);
}
