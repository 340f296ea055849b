/* Describing a ranking, and the kernels that use one. */
#pragma once

#include "core/kernel.h"
#include "prune/format/problems.h"

/* Checks the pattern's options against a checked weight. The scales are left to the caller. */
thin_status describe_ranking(const thin_tensor *weight, const thin_prune_options *settings, ranking *ranks);

/* For a job whose problem starts with its ranking: the bytes of workspace, and the ranking that uses them. */
size_t ranking_bytes(const kernel_job *job);
ranking ranking_in_workspace(const kernel_job *job);

extern const kernel prune_plain_masks[], prune_plain_sweeps[], prune_sm80_masks[], prune_sm80_sweeps[];
