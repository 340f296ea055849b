/* Pruning by score: any n:m, unstructured sparsity, Wanda, and SparseGPT's sweep. */
#pragma once

#include "core/kernel.h"
#include "core/weights.h"

extern const kernel_table prune_mask_table, prune_sweep_table;

/* Whether the options ask for more than the packable patterns' own pruning by magnitude. */
bool needs_scores(const thin_prune_options *settings);

prune_function prune_by_score;
