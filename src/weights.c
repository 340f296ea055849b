/* The calls on sparse weights. Each goes to the family that owns its pattern, which checks the rest. */
#include "block/weights.h"
#include "core/common.h"
#include "core/status.h"
#include "prune/prune.h"
#include "two_four/weights.h"

static bool is_block_pattern(thin_pattern pattern) {
  return pattern == THIN_BLOCK16 || pattern == THIN_BLOCK32 || pattern == THIN_BLOCK64 ||
         pattern == THIN_BLOCK128;
}

static bool has_blocks(const thin_packed *packed) {
  thin_packed given;
  return READ_STRUCT(&given, packed) == THIN_OK && is_block_pattern(given.pattern);
}

thin_status thin_prune(const thin_context *context, const thin_tensor *weight, const thin_tensor *pruned,
                       const thin_prune_options *options, const thin_call *call) {
  thin_prune_options settings;
  TRY(READ_STRUCT(&settings, options));
  if (needs_scores(&settings)) return prune_by_score(context, weight, pruned, options, call);
  return (is_block_pattern(settings.pattern) ? block_prune_weight : two_four_prune_weight)(
      context, weight, pruned, options, call);
}

thin_status thin_pack(const thin_context *context, const thin_tensor *weight, thin_packed *packed,
                      const thin_call *call) {
  return (has_blocks(packed) ? block_pack_weight : two_four_pack_weight)(context, weight, packed, call);
}

thin_status thin_unpack(const thin_context *context, const thin_packed *packed, const thin_tensor *weight,
                        const thin_call *call) {
  return (has_blocks(packed) ? block_unpack_weight : two_four_unpack_weight)(context, packed, weight, call);
}

thin_status thin_export(const thin_context *context, const thin_packed *packed, const thin_stored *stored,
                        const thin_call *call) {
  return (has_blocks(packed) ? block_export_weight : two_four_export_weight)(context, packed, stored, call);
}

thin_status thin_import(const thin_context *context, const thin_stored *stored, thin_packed *packed,
                        const thin_call *call) {
  return (has_blocks(packed) ? block_import_weight : two_four_import_weight)(context, stored, packed, call);
}

thin_status thin_linear(const thin_context *context, const thin_tensor *x, const thin_packed *weight,
                        const thin_tensor *y, const thin_linear_options *options, const thin_call *call) {
  return (has_blocks(weight) ? block_linear_weight : two_four_linear_weight)(context, x, weight, y, options,
                                                                             call);
}
