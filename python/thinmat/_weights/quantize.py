"""Getting a weight's 8-bit values and scales."""

import torch

from thinmat._backend import _native
from thinmat._backend.runtime import BYTE_DTYPES, check_float_tensor, holding_its_values, run

NAMES = {torch.float8_e4m3fn: "fp8", torch.int8: "int8"}
LIMITS = {torch.float8_e4m3fn: (-448, 448), torch.int8: (-128, 127)}


def check_format(pattern: str | None, dtype: torch.dtype | None, quantize_x: bool) -> None:
    if dtype is None:
        if quantize_x:
            raise ValueError("quantize_x needs an 8-bit weight; give dtype=torch.float8_e4m3fn or torch.int8")
    elif dtype not in BYTE_DTYPES:
        raise ValueError(f"dtype is {dtype!r}; expected torch.float8_e4m3fn or torch.int8")
    elif pattern not in (None, "2:4"):
        raise ValueError(f"pattern is {pattern!r}, and only 2:4 takes 8-bit values")


def quantize(matrix: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """The values, and a scale for each row, as thin_quantize gives them."""
    values, scale = (
        matrix.new_empty(matrix.shape, dtype=dtype),
        matrix.new_empty(len(matrix), dtype=torch.float32),
    )
    run(_native.quantize, matrix.device, matrix, values, scale)
    return values, scale


def values_and_scale(
    weight: torch.Tensor, dtype: torch.dtype, scale: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    if weight.dtype in BYTE_DTYPES and weight.dtype != dtype:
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
    return (steps.round() if dtype == torch.int8 else steps).clamp(*LIMITS[dtype]).to(dtype), scale
