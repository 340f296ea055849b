"""Following PyTorch's autocast, at no cost to a call outside it."""

import contextlib

import torch
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_compiling

from thinmat._backend.runtime import FLOAT_DTYPES


def autocast_dtype(tensor: torch.Tensor) -> torch.dtype | None:
    """The type to which autocast would now convert the tensor, if any."""
    if not _is_any_autocast_enabled() or tensor.dtype not in FLOAT_DTYPES:
        return None
    device_type = "cuda" if tensor.is_cuda else "cpu"
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def without_autocast(tensor: torch.Tensor) -> contextlib.AbstractContextManager[object]:
    """For the tensor's device. Switching it off takes microseconds, so that is skipped where it is off."""
    if is_compiling() or _is_any_autocast_enabled():
        return torch.autocast("cuda" if tensor.is_cuda else "cpu", enabled=False)
    return contextlib.nullcontext()


def cast(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """`Tensor.to` takes a microsecond to find that it has nothing to do."""
    return tensor if dtype is None or tensor.dtype == dtype else tensor.to(dtype)
