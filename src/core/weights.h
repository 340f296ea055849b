/* What a family of sparse weights provides: the public calls of the same names, for its own patterns. */
#pragma once

#include "thinmat.h"

typedef thin_status prune_function(const thin_context *, const thin_tensor *weight, const thin_tensor *pruned,
                                   const thin_prune_options *, const thin_call *);
typedef thin_status pack_function(const thin_context *, const thin_tensor *, thin_packed *,
                                  const thin_call *);
typedef thin_status unpack_function(const thin_context *, const thin_packed *, const thin_tensor *,
                                    const thin_call *);
typedef thin_status export_function(const thin_context *, const thin_packed *, const thin_stored *,
                                    const thin_call *);
typedef thin_status import_function(const thin_context *, const thin_stored *, thin_packed *,
                                    const thin_call *);
typedef thin_status linear_function(const thin_context *, const thin_tensor *x, const thin_packed *,
                                    const thin_tensor *y, const thin_linear_options *, const thin_call *);

/* Checks the other arguments of thin_linear against a checked weight, and reads the options into `settings`.
 */
thin_status check_linear(const thin_tensor *x, const thin_packed *weight, const thin_tensor *y,
                         const thin_linear_options *options, thin_linear_options *settings);

/* That a checked view lies outside the packed bytes. */
thin_status check_outside_weight(const thin_tensor *tensor, const char *name, const thin_packed *weight);
