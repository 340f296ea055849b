"""Getting a weight's 8-bit values and scales."""

import torch
from torch import Tensor

from thinmat._backend import _native
from thinmat._backend.checks import check_float_tensor, holding_its_values
from thinmat._backend.runtime import run
from thinmat._weights.formats import ROUNDINGS


def quantize(matrix: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The values, and a scale for each row, as thin_quantize gives them."""
    values, scale = (
        matrix.new_empty(matrix.shape, dtype=dtype),
        matrix.new_empty(len(matrix), dtype=torch.float32),
    )
    run(_native.quantize, matrix.device, matrix, values, scale)
    return values, scale


def values_and_scale(weight: Tensor, dtype: torch.dtype, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    if weight.dtype in ROUNDINGS and weight.dtype != dtype:
        raise TypeError(f"weight is {weight.dtype}, and dtype is {dtype}")
    if scale is None:
        if weight.dtype == dtype:
            raise ValueError(f"weight is {dtype} already, so it needs its scale")
        return quantize(weight, dtype)
    check_float_tensor(scale, "scale")
    rows = len(weight)
    if scale.shape not in ((), (1,), (1, 1), (rows,), (rows, 1)):
        raise ValueError(f"scale is {list(scale.shape)}; expected one number, or [{rows}] or [{rows}, 1]")
    scale = holding_its_values(scale, "scale").to(weight.device, torch.float32).reshape(-1).expand(rows)
    if weight.dtype == dtype:
        return weight, scale
    steps = torch.where(weight == 0, 0, weight.float() / scale[:, None])
    if not steps.isfinite().all():
        raise ValueError("an 8-bit weight must be finite, and weight / scale is not")
    return (steps if dtype.is_floating_point else steps.round()).clamp(*ROUNDINGS[dtype].limits).to(
        dtype
    ), scale
