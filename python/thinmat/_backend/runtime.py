"""Hands PyTorch's tensors, streams and threads to the C library."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from thinmat._backend import _native

INT4: torch.dtype = torch.int4  # type: ignore[attr-defined]  # PyTorch's stubs lack it

# The values of the enums in thinmat.h.
DTYPE_CODES = {
    torch.float32: 1,
    torch.float16: 2,
    torch.bfloat16: 3,
    torch.uint8: 4,
    torch.int32: 5,
    torch.int64: 6,
    torch.int8: 7,
    torch.float8_e4m3fn: 8,
    INT4: 9,
}
FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)

_library = torch.library.Library("thinmat", "DEF")

_Function = Callable[..., Any]
_contexts: dict[torch.device, "_native.Context"] = {}
_recordings: dict[int, list[str]] = {}


def context_of(device: torch.device) -> "_native.Context":
    """Made on first use. Its functions give the current stream, and allocate and release a workspace."""
    if device not in _contexts:
        if device.type not in ("cpu", "cuda"):
            raise RuntimeError(f"thinmat runs on the CPU and on CUDA, not on {device}")
        _contexts.setdefault(device, _open_cpu(device) if device.type == "cpu" else _open_cuda(device))
    return _contexts[device]


def _open_cpu(device: torch.device) -> "_native.Context":
    workspaces: dict[int, Tensor] = {}

    def allocate(size: int, stream: int) -> int:
        workspace = torch.empty(size, dtype=torch.uint8, device=device)
        workspaces[address := workspace.data_ptr()] = workspace
        return address

    return _native.open_cpu(os.fsencode(torch._C.__file__), device, lambda: 0, allocate, workspaces.pop)


def _open_cuda(device: torch.device) -> "_native.Context":
    index = device.index

    def allocate(size: int, stream: int) -> int:
        """From PyTorch's allocator, without the microseconds that making a tensor takes."""
        if index == torch._C._cuda_getDevice():
            return torch._C._cuda_cudaCachingAllocator_raw_alloc(size, stream)
        with torch.cuda.device(index):
            return torch._C._cuda_cudaCachingAllocator_raw_alloc(size, stream)

    current_stream = functools.partial(torch._C._cuda_getCurrentRawStream, index)
    return _native.open_cuda(
        index, device, current_stream, allocate, torch._C._cuda_cudaCachingAllocator_raw_delete
    )


def view(tensor: Tensor, device: torch.device, name: str) -> Tensor:
    """The C module calls this for a tensor that it cannot read as it is."""
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}; expected {device}")
    if tensor.dtype == torch.bool:
        return tensor.view(torch.uint8)
    if tensor.dtype not in DTYPE_CODES:
        raise TypeError(f"{name} is {tensor.dtype}, which thinmat does not take")
    # One that is mapped from a safetensors file can start at any byte, as GPT-2's weights do.
    return tensor.clone() if tensor.data_ptr() % tensor.element_size() else tensor


_native.connect(Tensor, torch.nn.Parameter, view)


def run(operation: _Function, device: torch.device, *operands: object, kernel: str | None = None) -> Any:
    """Calls an operation of the C module, whose tensors must be on `device`."""
    result = operation(_contexts.get(device) or context_of(device), kernel, *operands)
    if _recordings and type(result) is str:
        note_kernel(result)
    return result


def define_operation(
    schema: str,
    compute: _Function,
    allocate: _Function,
    backward: _Function | None = None,
    remember: _Function | None = None,
) -> None:
    """Registers torch.ops.thinmat.NAME. `allocate` gives its results without running it, for the compiler."""
    name = _library.define(schema)
    _library.impl(name, compute, "CompositeExplicitAutograd")
    torch.library.register_fake(f"thinmat::{name}", allocate, lib=_library)
    if backward:
        torch.library.register_autograd(f"thinmat::{name}", backward, setup_context=remember, lib=_library)


def is_plain_call(*tensors: Tensor | None) -> bool:
    """Whether the dispatcher would do nothing but call the kernel, so that its microseconds can be saved."""
    if is_compiling():
        return False
    if forward_ad._current_level >= 0:
        raise NotImplementedError("thinmat has no forward-mode derivatives")
    if _len_torch_dispatch_stack() or _are_functorch_transforms_active() or _is_tracing():
        return False
    return _native.are_plain(tensors, is_grad_enabled())


def note_kernel(name: str) -> None:
    if not is_compiling():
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
