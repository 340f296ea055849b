/* Pruning by score (any n:m, unstructured sparsity, Wanda and SparseGPT's sweep), and applying a mask. */
#pragma once

#include "core/kernel.h"

extern const kernel_table prune_mask_table, prune_sweep_table, prune_bitmask_table;

/* Whether the options ask for more than the packable patterns' own pruning by magnitude. */
bool needs_scores(const thin_prune_options *settings);

/* As a weight_format's `prune`. */
thin_status prune_by_score(const thin_context *context, const thin_tensor *weight, const thin_tensor *pruned,
                           const thin_prune_options *settings, const thin_call *call);
