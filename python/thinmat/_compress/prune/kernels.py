"""The C library's masks and sweep."""

import torch

from thinmat._backend import _native
from thinmat._backend.checks import holding_its_values
from thinmat._backend.runtime import DTYPE_CODES, run
from thinmat._compress.prune.pattern import N_M, UNSTRUCTURED, Pattern
from thinmat._ops.prune import prune_packable

SWEEP_COLUMNS = 128


def _operands(
    weight: torch.Tensor, output: torch.Tensor, pattern: Pattern, scales: torch.Tensor | None
) -> tuple[object, ...]:
    kind = N_M if pattern.group else UNSTRUCTURED
    return weight, output, (kind, pattern.kept, pattern.group), pattern.sparsity, scales


def keep_largest(weight: torch.Tensor, pattern: Pattern, norms: torch.Tensor | None = None) -> torch.Tensor:
    """By magnitude, or with the input channels' `norms` by Wanda's score, which competes within rows."""
    if pattern.has_kernel and norms is None:
        return prune_packable(weight, pattern.code, pattern.sparsity)
    values = holding_its_values(weight, "weight")
    pruned = values.new_empty(values.shape)
    is_per_row = norms is not None and not pattern.group
    run(_native.prune, weight.device, *_operands(values, pruned, pattern, norms), is_per_row)
    return torch.where(pruned != 0, weight, 0) if weight.requires_grad else pruned


def sweep(
    weight: torch.Tensor,
    factor: torch.Tensor,
    pattern: Pattern,
    dtype: torch.dtype = torch.float32,
    scale: torch.Tensor | None = None,
) -> None:
    """SparseGPT over a whole fp32 weight, in place. Kept values become `scale` times values of `dtype`."""
    width = SWEEP_COLUMNS - SWEEP_COLUMNS % (pattern.group or 1)
    for first in range(0, weight.shape[1], width):
        stop = first + width
        part = weight[:, first:stop]
        errors = part.new_empty(part.shape)
        run(
            _native.sparsegpt_sweep,
            weight.device,
            *_operands(part, errors, pattern, scale),
            factor[first:stop, first:stop],
            DTYPE_CODES[dtype],
        )
        weight[:, stop:].addmm_(errors, factor[first:stop, stop:], alpha=-1)
