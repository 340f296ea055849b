"""thinmat.quantize: rounding tokens to 8 bits."""

import torch
from torch import Tensor

from thinmat._backend.checks import check_float_tensor
from thinmat._backend.runtime import is_plain_call
from thinmat._weights.formats import EIGHT_BIT, ROUNDINGS
from thinmat._weights.quantize import quantize as quantize_rows


def quantize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Rounds x [..., in] to torch.float8_e4m3fn or torch.int8, as `linear` does under `quantize_x`.

    It gives the values, and an fp32 scale [...] for each token. Neither takes a gradient. Under torch.compile
    it is ordinary PyTorch code, which the compiler can fuse into whatever produced x.
    """
    check_float_tensor(x, "x")
    if dtype not in EIGHT_BIT:
        raise ValueError(f"dtype is {dtype!r}; expected {' or '.join(map(str, EIGHT_BIT))}")
    if x.dim() == 0:
        raise ValueError("x is []; expected at least one dimension")
    if is_plain_call(x := x.detach()):
        values, scale = quantize_rows(x.unsqueeze(0).flatten(0, -2), dtype)
        return values.view(x.shape), scale.view(x.shape[:-1])
    return _quantize_in_torch(x.float(), dtype)


def _quantize_in_torch(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The steps of src/quantize/eight_bit.h."""
    limit = ROUNDINGS[dtype].limits[1]
    largest = x.abs().amax(-1, keepdim=True) if x.shape[-1] else x.sum(-1, keepdim=True)
    is_finite = largest < torch.inf
    size = torch.where(largest == 0, limit, largest.clamp(min=2.0**-100))
    limits = torch.full_like(size, limit)  # with a number, PyTorch would multiply by a reciprocal
    # The compiler may keep more bits of x here than it did for `largest`, hence the clamp.
    steps = torch.where(is_finite, x * (limits / size), 0).clamp(-limit, limit)
    values = (steps if dtype.is_floating_point else steps.round()).to(dtype)
    return values, torch.where(is_finite, size / limits, torch.nan).squeeze(-1)
