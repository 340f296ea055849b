"""Making and reading a weight's private bytes.

A descriptor is (pattern, type, rows, columns, form), as in thin_packed, and for a block pattern then the
number of blocks. Where no kernel takes the weight, such as 2:4 in fp32 on a GPU, it is *parked*: the bytes
are the stored form's, so that `model.cuda().half()` works.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from thinmat import _native
from thinmat._prune import TWO_FOUR
from thinmat._runtime import DTYPE_CODES, library, run, view

Descriptor = Sequence[int]
PARKED = 0

_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}


def dtype_of(descriptor: Descriptor) -> torch.dtype:
    return _DTYPES[int(descriptor[1])]


def has_kernels(device: torch.device, dtype: torch.dtype, pattern: int) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and (dtype != torch.float32 or pattern != TWO_FOUR))


def stored_shapes(
    pattern: int, rows: int, columns: int, blocks: int = 0
) -> tuple[tuple[int, ...], tuple[int, int]]:
    """Of the values, and of the mask. A block pattern's code is its size."""
    if pattern == TWO_FOUR:
        return (rows, 2 * -(-columns // 4)), (rows, -(-columns // 8))
    return (blocks, pattern, pattern), (-(-rows // pattern), -(-columns // pattern))


def _describe(
    pattern: int, dtype: torch.dtype, rows: int, columns: int, form: int, blocks: int
) -> Descriptor:
    return (pattern, DTYPE_CODES[dtype], rows, columns, form, *([] if pattern == TWO_FOUR else [blocks]))


def packed_view(data: torch.Tensor, descriptor: Descriptor) -> tuple[int, ...]:
    if descriptor[4] == PARKED:
        raise TypeError(
            f"no kernel takes a {dtype_of(descriptor)} weight on {data.device}; "
            "use the CPU, or CUDA with .half() or .bfloat16()"
        )
    return (data.data_ptr(), data.numel(), *descriptor)


def _make(
    operation: Callable[..., Any], like: torch.Tensor, pattern: int, *source: object
) -> tuple[torch.Tensor, Descriptor]:
    size, *fields = run(operation, like.device, (0, 0, pattern, 0, 0, 0, 0), *source)
    data = torch.empty(size, dtype=torch.uint8, device=like.device)
    descriptor = _describe(pattern, like.dtype, *fields)
    run(operation, like.device, packed_view(data, descriptor), *source)
    return data, descriptor


def from_dense(weight: torch.Tensor, pattern: int) -> tuple[torch.Tensor, Descriptor]:
    return _make(_native.pack, weight, pattern, view(weight, weight.device, "weight"))


def _stored_views(values: torch.Tensor, mask: torch.Tensor, shape: Sequence[int]) -> tuple[object, ...]:
    return view(values, values.device, "values"), view(mask, values.device, "mask"), tuple(shape)


def from_stored(
    values: torch.Tensor, mask: torch.Tensor, shape: Sequence[int], pattern: int
) -> tuple[torch.Tensor, Descriptor]:
    if has_kernels(values.device, values.dtype, pattern):
        return _make(_native.import_stored, values, pattern, *_stored_views(values, mask, shape))
    data = torch.cat([values.contiguous().view(-1).view(torch.uint8), mask.reshape(-1)])
    return data, _describe(pattern, values.dtype, shape[0], shape[1], PARKED, len(values))


def overwrite(data: torch.Tensor, descriptor: Descriptor, values: torch.Tensor, mask: torch.Tensor) -> None:
    """Keeps the address, which a CUDA graph may hold. Changes nothing if the stored form is bad."""
    if descriptor[4] == PARKED:
        data.copy_(from_stored(values, mask, descriptor[2:4], descriptor[0])[0])
        return
    run(
        _native.import_stored,
        data.device,
        packed_view(data, descriptor),
        *_stored_views(values, mask, descriptor[2:4]),
    )
    torch.autograd.graph.increment_version(data)


def to_stored(data: torch.Tensor, descriptor: Descriptor) -> tuple[torch.Tensor, torch.Tensor]:
    values_shape, mask_shape = stored_shapes(descriptor[0], descriptor[2], descriptor[3], *descriptor[5:])
    values, mask = data.new_empty(values_shape, dtype=dtype_of(descriptor)), data.new_empty(mask_shape)
    if descriptor[4] == PARKED:
        values.view(-1).view(torch.uint8).copy_(data[: values.nbytes])
        mask.view(-1).copy_(data[values.nbytes :])
    else:
        run(
            _native.export_stored,
            data.device,
            packed_view(data, descriptor),
            *_stored_views(values, mask, descriptor[2:4]),
        )
    return values, mask


def _allocate_dense(data: torch.Tensor, descriptor: Descriptor) -> torch.Tensor:
    return data.new_empty(descriptor[2], descriptor[3], dtype=dtype_of(descriptor))


def _unpack(data: torch.Tensor, descriptor: Descriptor) -> torch.Tensor:
    if descriptor[4] == PARKED:
        values, mask = to_stored(data.cpu(), descriptor)
        return _unpack(*from_stored(values, mask, descriptor[2:4], descriptor[0])).to(data.device)
    weight = _allocate_dense(data, descriptor)
    run(_native.unpack, data.device, packed_view(data, descriptor), view(weight, data.device, "weight"))
    return weight


library.define("unpack(Tensor data, SymInt[] descriptor) -> Tensor")
library.impl("unpack", _unpack, "CompositeExplicitAutograd")
torch.library.register_fake("thinmat::unpack", _allocate_dense, lib=library)
