"""Making and reading a weight's private bytes.

A descriptor is (pattern, type, rows, columns, form), as in thin_packed. A block pattern adds its number of
blocks, and an 8-bit weight adds (0, the type of its values, whether it quantises x). Where no kernel takes
the weight, such as 2:4 in fp32 on a GPU, it is *parked*: the bytes are the stored form's, so that
`model.cuda().half()` works.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from thinmat._backend import _native
from thinmat._backend.runtime import BYTE_DTYPES, DTYPE_CODES, library, run
from thinmat._ops.prune import TWO_FOUR

Descriptor = Sequence[int]
PARKED = 0

_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}


class Parts(NamedTuple):
    """A weight in the stored form."""

    values: torch.Tensor
    mask: torch.Tensor
    shape: Sequence[int]
    dtype: torch.dtype  # of x and y
    scale: torch.Tensor | None = None  # with 8-bit values
    quantizes_x: bool = False

    def tensors(self) -> list[torch.Tensor]:
        return [self.values, self.mask, *([] if self.scale is None else [self.scale])]

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Parts":
        scale = None if self.scale is None else change(self.scale)
        return self._replace(values=change(self.values), mask=change(self.mask), scale=scale)

    def to(self, device: torch.device | None, dtype: torch.dtype | None) -> "Parts":
        """8-bit values stay as they are, whatever the type of x."""
        values = self.values.to(device, dtype if self.scale is None else None)
        return self._replace(values=values, dtype=dtype or self.dtype).map(
            lambda part: part.to(values.device)
        )


def dtype_of(descriptor: Descriptor) -> torch.dtype:
    return _DTYPES[int(descriptor[1])]


def value_dtype_of(descriptor: Descriptor) -> torch.dtype:
    return _DTYPES[int(descriptor[6 if len(descriptor) > 6 else 1])]


def quantizes_x(descriptor: Descriptor) -> bool:
    return len(descriptor) > 7 and bool(descriptor[7])


def has_kernels(device: torch.device, dtype: torch.dtype, pattern: int) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and (dtype != torch.float32 or pattern != TWO_FOUR))


def stored_shapes(
    pattern: int, rows: int, columns: int, blocks: int = 0
) -> tuple[tuple[int, ...], tuple[int, int]]:
    """Of the values, and of the mask. A block pattern's code is its size."""
    if pattern == TWO_FOUR:
        return (rows, 2 * -(-columns // 4)), (rows, -(-columns // 8))
    return (blocks, pattern, pattern), (-(-rows // pattern), -(-columns // pattern))


def _describe(pattern: int, dtype: torch.dtype, rows: int, columns: int, form: int, *more: int) -> Descriptor:
    return (pattern, DTYPE_CODES[dtype], rows, columns, form, *more)


def packed_view(data: torch.Tensor, descriptor: Descriptor) -> tuple[torch.Tensor, Descriptor]:
    if descriptor[4] == PARKED:
        raise TypeError(
            f"no kernel takes a {dtype_of(descriptor)} weight on {data.device}; "
            "use the CPU, or CUDA with .half() or .bfloat16()"
        )
    return data, descriptor


def _make(
    operation: Callable[..., Any], device: torch.device, blank: Descriptor, *source: object
) -> tuple[torch.Tensor, Descriptor]:
    """`blank` has the pattern and the types, and packing fills in the rest."""
    size, *fields, blocks = run(operation, device, (None, blank), *source)
    data = torch.empty(size, dtype=torch.uint8, device=device)
    descriptor = (*blank[:2], *fields, *(blank[5:] if blank[0] == TWO_FOUR else [blocks]))
    run(operation, device, packed_view(data, descriptor), *source)
    return data, descriptor


def _byte_fields(values: torch.Tensor, quantizes_x: bool) -> tuple[int, ...]:
    return (0, DTYPE_CODES[values.dtype], int(quantizes_x)) if values.dtype in BYTE_DTYPES else ()


def from_dense(weight: torch.Tensor, pattern: int) -> tuple[torch.Tensor, Descriptor]:
    blank = _describe(pattern, weight.dtype, 0, 0, 0)
    return _make(_native.pack, weight.device, blank, weight)


def from_quantized(
    values: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype, quantizes_x: bool
) -> tuple[torch.Tensor, Descriptor]:
    blank = _describe(TWO_FOUR, dtype, 0, 0, 0, *_byte_fields(values, quantizes_x))
    return _make(_native.pack_quantized, values.device, blank, values, scale)


def _operands(parts: Parts) -> tuple[object, ...]:
    return parts.values, parts.mask, parts.shape, parts.scale


def from_stored(parts: Parts, pattern: int) -> tuple[torch.Tensor, Descriptor]:
    values = parts.values
    more = _byte_fields(values, parts.quantizes_x) if pattern == TWO_FOUR else (len(values),)
    parked = _describe(pattern, parts.dtype, parts.shape[0], parts.shape[1], PARKED, *more)
    if has_kernels(values.device, parts.dtype, pattern):
        return _make(_native.import_stored, values.device, parked, *_operands(parts))
    return torch.cat([tensor.contiguous().view(-1).view(torch.uint8) for tensor in parts.tensors()]), parked


def overwrite(data: torch.Tensor, descriptor: Descriptor, parts: Parts) -> None:
    """Keeps the address, which a CUDA graph may hold. Changes nothing if the stored form is bad."""
    if descriptor[4] == PARKED:
        data.copy_(from_stored(parts, descriptor[0])[0])
        return
    run(_native.import_stored, data.device, packed_view(data, descriptor), *_operands(parts))
    torch.autograd.graph.increment_version(data)


def blank_parts(descriptor: Descriptor, device: torch.device | str | int | None) -> Parts:
    """Uninitialised."""
    values_shape, mask_shape = stored_shapes(descriptor[0], descriptor[2], descriptor[3], *descriptor[5:6])
    value_dtype = value_dtype_of(descriptor)
    return Parts(
        torch.empty(values_shape, dtype=value_dtype, device=device),
        torch.empty(mask_shape, dtype=torch.uint8, device=device),
        descriptor[2:4],
        dtype_of(descriptor),
        torch.empty(descriptor[2], dtype=torch.float32, device=device)
        if value_dtype in BYTE_DTYPES
        else None,
        quantizes_x(descriptor),
    )


def to_stored(data: torch.Tensor, descriptor: Descriptor) -> Parts:
    parts = blank_parts(descriptor, data.device)
    if descriptor[4] == PARKED:
        tensors = parts.tensors()
        for tensor, source in zip(tensors, data.split([each.nbytes for each in tensors]), strict=True):
            tensor.view(-1).view(torch.uint8).copy_(source)
    else:
        run(_native.export_stored, data.device, packed_view(data, descriptor), *_operands(parts))
    return parts


def _allocate_dense(data: torch.Tensor, descriptor: Descriptor) -> torch.Tensor:
    return data.new_empty(descriptor[2], descriptor[3], dtype=dtype_of(descriptor))


def _unpack(data: torch.Tensor, descriptor: Descriptor) -> torch.Tensor:
    if descriptor[4] == PARKED:
        return _unpack(*from_stored(to_stored(data.cpu(), descriptor), descriptor[0])).to(data.device)
    weight = _allocate_dense(data, descriptor)
    run(_native.unpack, data.device, packed_view(data, descriptor), weight)
    return weight


library.define("unpack(Tensor data, SymInt[] descriptor) -> Tensor")
library.impl("unpack", _unpack, "CompositeExplicitAutograd")
torch.library.register_fake("thinmat::unpack", _allocate_dense, lib=library)
