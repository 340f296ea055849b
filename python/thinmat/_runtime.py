"""Hands PyTorch's tensors, streams and threads to the C library."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd import forward_ad

from thinmat import _native

# The values of the enums in thinmat.h.
DTYPE_CODES = {
    torch.float32: 1,
    torch.float16: 2,
    torch.bfloat16: 3,
    torch.uint8: 4,
    torch.int8: 7,
    torch.float8_e4m3fn: 8,
}
FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
BYTE_DTYPES = (torch.float8_e4m3fn, torch.int8)

library = torch.library.Library("thinmat", "DEF")

# (address, type, shape, strides), and perhaps the tensor, to keep it alive.
View = tuple[Any, ...]

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_contexts: dict[torch.device, int] = {}
_recordings: dict[int, list[str]] = {}


def context_of(device: torch.device) -> int:
    """The address of the device's context, which is made on first use."""
    context = _contexts.get(device)
    if context is not None:
        return context
    if device.type == "cpu":
        context = _native.open_cpu(os.fsencode(torch._C.__file__))
    elif device.type == "cuda":
        context = _native.open_cuda(device.index)
    else:
        raise RuntimeError(f"thinmat runs on the CPU and on CUDA, not on {device}")
    return _contexts.setdefault(device, context)


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor that is mapped from a safetensors file can start at any byte, as GPT-2's weights do."""
    return tensor.clone() if tensor.data_ptr() % tensor.element_size() else tensor


def view(tensor: torch.Tensor, device: torch.device, name: str) -> View:
    """Describes an input, or an output that PyTorch allocated, which must be on `device`."""
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}; expected {device}")
    code = DTYPE_CODES.get(tensor.dtype)
    if code is None:
        raise TypeError(f"{name} is {tensor.dtype}, which thinmat does not take")
    tensor = aligned(tensor)
    return tensor.data_ptr(), code, tensor.shape, tensor.stride(), tensor


def run(
    operation: Callable[..., Any], device: torch.device, *operands: object, kernel: str | None = None
) -> Any:
    """Calls an operation of the C module on the current stream, with a workspace if it needs one."""
    context = context_of(device)
    index = device.index
    stream = 0 if index is None else torch._C._cuda_getCurrentRawStream(index)
    result = operation(context, stream, kernel, 0, 0, *operands)
    if type(result) is int:
        workspace = torch.empty(result, dtype=torch.uint8, device=device)
        result = operation(context, stream, kernel, workspace.data_ptr(), result, *operands)
    if _recordings and type(result) is str:
        note_kernel(result)
    return result


def is_plain_call(*tensors: torch.Tensor | None) -> bool:
    """Whether the dispatcher would do nothing but call the kernel, so that its microseconds can be saved."""
    if torch.compiler.is_compiling():
        return False
    if forward_ad._current_level >= 0:
        raise NotImplementedError("thinmat has no forward-mode derivatives")
    if (
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    ):
        return False
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _PLAIN_TYPES
            or (tensor.requires_grad and torch.is_grad_enabled())
            or tensor.is_neg()
            or tensor.is_meta
        ):
            return False
    return True


def check_float_tensor(tensor: torch.Tensor, name: str, others: tuple[torch.dtype, ...] = ()) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; expected a tensor")
    if tensor.dtype not in FLOAT_DTYPES + others:
        raise TypeError(f"{name} is {tensor.dtype}; expected float16, bfloat16 or float32")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} is sparse or nested; expected an ordinary dense tensor")


def holding_its_values(tensor: torch.Tensor, name: str) -> torch.Tensor:
    """For calls that bypass the dispatcher: some tensors have an address that does not hold their values."""
    if not is_plain_call(tensor := tensor.detach().resolve_neg()):
        raise TypeError(
            f"{name} must be an ordinary tensor with data, outside torch.compile; "
            f"got a {type(tensor).__name__} on {tensor.device}"
        )
    return tensor


def note_kernel(name: str) -> None:
    for names in list(_recordings.values()):
        names.append(name)


@contextlib.contextmanager
def record_kernels() -> Iterator[list[str]]:
    """Yields a list that collects the name of each kernel that thinmat launches, from any thread.

    Work handed to PyTorch's dense product appears as "dense". Replays of a CUDA graph do not appear.
    """
    names: list[str] = []
    _recordings[id(names)] = names
    try:
        yield names
    finally:
        del _recordings[id(names)]
