"""The C library's masks and sweep."""

import torch

from thinmat._backend import _native
from thinmat._backend.checks import holding_its_values
from thinmat._backend.runtime import DTYPE_CODES, run
from thinmat._compress.prune.pattern import N_M, UNSTRUCTURED, Pattern
from thinmat._ops.prune import prune_packable
from thinmat._weights.formats import WHOLE_ROW, Rounding
from thinmat._weights.quantize import int4_scales

SWEEP_COLUMNS = 128


def _operands(
    weight: torch.Tensor, output: torch.Tensor, pattern: Pattern, scales: torch.Tensor | None
) -> tuple[object, ...]:
    kind = N_M if pattern.group else UNSTRUCTURED
    return weight, output, (kind, pattern.kept, pattern.group), pattern.sparsity, scales


def keep_largest(weight: torch.Tensor, pattern: Pattern, norms: torch.Tensor | None = None) -> torch.Tensor:
    """By magnitude, or with the input channels' `norms` by Wanda's score, which competes within rows."""
    if weight.dim() == 3:
        own = [None] * len(weight) if norms is None else norms
        return torch.stack([keep_largest(each, pattern, own[at]) for at, each in enumerate(weight)])
    if pattern.has_kernel and norms is None:
        return prune_packable(weight, pattern.code, pattern.sparsity)
    values = holding_its_values(weight, "weight")
    pruned = values.new_empty(values.shape)
    is_per_row = norms is not None and not pattern.group
    run(_native.prune, weight.device, *_operands(values, pruned, pattern, norms), is_per_row)
    return torch.where(pruned != 0, weight, 0) if weight.requires_grad else pruned


def _sweep_columns(
    weight: torch.Tensor,
    factor: torch.Tensor,
    columns: slice,
    pattern: Pattern,
    dtype: torch.dtype,
    scale: torch.Tensor | None,
) -> None:
    """Sweeps up to SWEEP_COLUMNS, and passes their errors on to all that follow."""
    part = weight[:, columns]
    errors = part.new_empty(part.shape)
    run(
        _native.sparsegpt_sweep,
        weight.device,
        *_operands(part, errors, pattern, scale),
        factor[columns, columns],
        DTYPE_CODES[dtype],
    )
    weight[:, columns.stop :].addmm_(errors, factor[columns, columns.stop :], alpha=-1)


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
        _sweep_columns(weight, factor, slice(first, first + width), pattern, dtype, scale)


def sweep_to_int4(
    weight: torch.Tensor, factor: torch.Tensor, pattern: Pattern, rounding: Rounding, scale_dtype: torch.dtype
) -> torch.Tensor:
    """The same for int4. A group's scale is chosen when the sweep reaches it. Gives them all, in fp32."""

    def scale_for(part: torch.Tensor) -> torch.Tensor:
        scale = int4_scales(part, WHOLE_ROW, rounding.sweep_peak)[:, 0].to(scale_dtype).float()
        return torch.where(scale == 0, torch.finfo(scale_dtype).tiny, scale)

    if rounding.group_size == WHOLE_ROW:
        sweep(weight, factor, pattern, rounding.dtype, scale := scale_for(weight))
        return scale[:, None]
    scales = []
    for first in range(0, weight.shape[1], rounding.group_size):
        columns = slice(first, first + rounding.group_size)
        scales.append(scale_for(weight[:, columns]))
        _sweep_columns(weight, factor, columns, pattern, rounding.dtype, scales[-1])
    return torch.stack(scales, 1)
