/* What a format of sparse weights provides, and the checks that all share. */
#pragma once

#include "core/context.h"

/* A weight format: the public calls of the same names, for the patterns that src/api/weights.c lists it
 * under. The context has been checked, and so have the dense tensors that are pruned or packed. Descriptors
 * and pruning options are copies in this release's layout. */
typedef struct {
  thin_status (*prune)(const thin_context *, const thin_tensor *weight, const thin_tensor *pruned,
                       const thin_prune_options *, const thin_call *);
  thin_status (*pack)(const thin_context *, const thin_tensor *, thin_packed *, const thin_call *);
  thin_status (*pack_quantized)(const thin_context *, const thin_tensor *values, const thin_tensor *scale,
                                thin_packed *, const thin_call *); /* optional */
  thin_status (*unpack)(const thin_context *, const thin_packed *, const thin_tensor *, const thin_call *);
  thin_status (*export_stored)(const thin_context *, const thin_packed *, const thin_stored *,
                               const thin_call *);
  thin_status (*import_stored)(const thin_context *, const thin_stored *, thin_packed *, const thin_call *);
  thin_status (*linear)(const thin_context *, const thin_tensor *x, const thin_packed *, const thin_tensor *y,
                        const thin_linear_options *, const thin_call *);
} weight_format;

#define FAIL_UNFILLED() \
  FAIL(THIN_INVALID, "the packed weight's descriptor was not filled in by thin_pack or thin_import")

enum { MAX_EXPERTS = 4096 };

thin_status check_expert_count(int64_t experts);

/* Checks the context, and copies a caller's descriptor to `own`. */
thin_status read_descriptor(const thin_context *context, const thin_packed *packed, const char *name,
                            thin_packed *own);

thin_status check_sparsity(double sparsity);

/* That a descriptor's form is this one, and that its memory holds the bytes that are needed. */
thin_status check_form(const thin_packed *packed, int64_t form);
thin_status check_storage(const thin_packed *packed, size_t needed);

/* That the fields for quantised weights are unset. `stored` may be null. */
thin_status check_unquantized(const thin_packed *packed, const thin_stored *stored);

/* That a checked view lies outside the packed bytes, and for a destination, that it can be written. */
thin_status check_outside_weight(const thin_tensor *tensor, const char *name, const thin_packed *weight);
thin_status check_destination(const thin_tensor *output, const char *name, const thin_packed *source);

/* Checks the other arguments of thin_linear against a checked weight, and reads the options into `settings`.
 */
thin_status check_linear(const thin_tensor *x, const thin_packed *weight, const thin_tensor *y,
                         const thin_linear_options *options, thin_linear_options *settings);

/* Its two halves, for a product of several weights: what they share, and what each has of its own. */
thin_status check_linear_call(const thin_tensor *x, const thin_packed *weight, const thin_tensor *y,
                              int64_t outputs, const thin_linear_options *options,
                              thin_linear_options *settings);
thin_status check_linear_part(const thin_packed *weight, const thin_tensor *bias, const thin_tensor *y);
