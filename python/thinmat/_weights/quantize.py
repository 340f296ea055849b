"""Getting a weight's 8-bit or int4 values, and its scales."""

import torch
import torch.nn.functional as F
from torch import Tensor

from thinmat._backend import _native
from thinmat._backend.checks import check_float_tensor, holding_its_values
from thinmat._backend.runtime import INT4, run
from thinmat._weights.formats import GROUP_SIZES, ROUNDINGS, WHOLE_ROW, scales_along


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


# ---- int4. Matrices may be stacked, and the compiler can trace all but the last function. ----


def in_groups(matrix: Tensor, group_size: int) -> Tensor:
    """[..., groups, size], padded with zeros."""
    columns = matrix.shape[-1]
    groups, size = (
        scales_along(columns, group_size),
        max(columns, 1) if group_size == WHOLE_ROW else group_size,
    )
    if spare := groups * size - columns:  # padding by nothing would copy too
        matrix = F.pad(matrix, (0, spare))
    return matrix.reshape(*matrix.shape[:-1], groups, size)


def int4_scales(matrix: Tensor, group_size: int, peak: float = 8.0) -> Tensor:
    """A group's largest weight becomes -8, whatever its sign, so all 16 values serve. Rounding a rounded
    weight then changes nothing."""
    groups = in_groups(matrix, group_size)
    low, high = groups.amin(-1), groups.amax(-1)
    return torch.where(-low >= high, low, high) / -peak


def int4_steps(matrix: Tensor, scale: Tensor, group_size: int) -> Tensor:
    """Each weight over its scale, in fp32, and zero for a scale of zero."""
    divisor = torch.where(scale == 0, torch.inf, scale.float())
    return (in_groups(matrix, group_size) / divisor[..., None]).flatten(-2)[..., : matrix.shape[-1]]


def times_scales(values: Tensor, scale: Tensor, group_size: int) -> Tensor:
    return (in_groups(values, group_size) * scale[..., None]).flatten(-2)[..., : values.shape[-1]]


def group_size_of(scale: Tensor, columns: int) -> int | None:
    """The first that gives a row this many scales."""
    count = scale.shape[1] if scale.dim() == 2 else 1
    return next((size for size in GROUP_SIZES if scales_along(columns, size) == count), None)


def int4_values_and_scale(
    weight: Tensor, group_size: int, scale: Tensor | None, x_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The values are in int8, and the scales in `x_dtype`."""
    if weight.dtype == torch.float8_e4m3fn:
        raise TypeError(f"weight is {weight.dtype}, and dtype is {INT4}")
    if scale is None:
        if weight.dtype == torch.int8:
            raise ValueError("weight holds int4 values already, so it needs its scale")
        scale = int4_scales(weight.float(), group_size)
    shape = len(weight), scales_along(weight.shape[1], group_size)
    if scale.shape != shape and (scale.shape != shape[:1] or shape[1] != 1):
        raise ValueError(f"scale is {list(scale.shape)}; expected {list(shape)}")
    scale = holding_its_values(scale, "scale").to(weight.device, x_dtype).reshape(shape)
    if weight.dtype == torch.int8:
        return weight, scale
    if not weight.isfinite().all():
        raise ValueError("an int4 weight must be finite")
    return int4_steps(weight, scale, group_size).round_().clamp_(-8, 7).to(torch.int8), scale
