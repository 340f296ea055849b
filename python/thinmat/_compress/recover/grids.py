"""What packing keeps of a weight, in fp32. Its own kernels can be neither traced nor given a stack."""

import torch

from thinmat._weights.formats import Rounding
from thinmat._weights.quantize import in_groups, int4_scales, int4_steps, times_scales

# Where a group's largest weight may land, as for `int4_scales`. Past 8 or -7, it is clipped.
PEAKS = (8.0, 8.3, 8.6, 9.0, 7.7, 7.4, 7.0, -7.0, -7.3, -7.6, -6.7)


def in_8_bits(values: torch.Tensor, rounding: Rounding) -> torch.Tensor:
    values, dtype = values.float(), rounding.dtype
    scale = values.abs().amax(-1, keepdim=True).clamp(min=1e-30) / rounding.limits[1]
    steps = values / scale
    return (steps.to(dtype).float() if dtype.is_floating_point else steps.round()) * scale


def in_int4(values: torch.Tensor, scale: torch.Tensor, rounding: Rounding) -> torch.Tensor:
    steps = int4_steps(values, scale, rounding.group_size).round_().clamp_(*rounding.limits)
    return times_scales(steps, scale, rounding.group_size)


def best_scales(
    values: torch.Tensor, importance: torch.Tensor, rounding: Rounding, dtype: torch.dtype
) -> torch.Tensor:
    """For each group of int4, the scale in `dtype` with the least squared error times `importance`."""
    peaks = int4_scales(values, rounding.group_size, 1.0)
    best, least = (peaks / PEAKS[0]).to(dtype), torch.full_like(peaks, torch.inf)
    for peak in PEAKS:
        scale = (peaks / peak).to(dtype)
        errors = in_int4(values, scale, rounding).sub_(values).square_().mul_(importance)
        error = in_groups(errors, rounding.group_size).sum(-1)
        best, least = torch.where(error < least, scale, best), torch.minimum(error, least)
    return best
