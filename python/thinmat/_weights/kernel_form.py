"""Making and reading a weight's private bytes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from thinmat._backend import _native
from thinmat._backend.runtime import define_operation, run
from thinmat._weights.formats import PARKED, Blocks, Descriptor, Parts


def packed_view(data: Tensor, descriptor: Descriptor) -> tuple[Tensor, Descriptor]:
    if descriptor.form == PARKED:
        raise TypeError(
            f"no kernel takes a {descriptor.dtype} weight on {data.device}; "
            "use the CPU, or CUDA with .half() or .bfloat16()"
        )
    if descriptor.quantizes_x and hasattr(data, "_form"):  # see `overwrite`
        return data, descriptor._replace(form=data._form)
    return data, descriptor


def _make(
    operation: Callable[..., Any], device: torch.device, blank: Descriptor, *source: object
) -> tuple[Tensor, Descriptor]:
    """`blank` has the pattern and the types, and packing fills in the rest."""
    size, rows, columns, form, blocks = run(operation, device, (None, blank), *source)
    data = torch.empty(size, dtype=torch.uint8, device=device)
    descriptor = blank._replace(rows=rows, columns=columns, form=form, blocks=blocks)
    run(operation, device, packed_view(data, descriptor), *source)
    return data, descriptor


def from_dense(blank: Descriptor, values: Tensor, *scale: Tensor) -> tuple[Tensor, Descriptor]:
    return _make(_native.pack_quantized if scale else _native.pack, values.device, blank, values, *scale)


def _operands(parts: Parts) -> tuple[object, ...]:
    return parts.values, parts.mask, parts.shape, parts.scale


def from_stored(parts: Parts) -> tuple[Tensor, Descriptor]:
    device, blocks = parts.values.device, len(parts.values) if isinstance(parts.format, Blocks) else 0
    parked = parts.format.describe(
        parts.dtype, *parts.shape, blocks=blocks, quantizes_x=int(parts.quantizes_x), experts=parts.experts
    )
    if parts.format.has_kernels(device, parts.dtype):
        return _make(_native.import_stored, device, parked, *_operands(parts))
    return torch.cat([tensor.contiguous().view(-1).view(torch.uint8) for tensor in parts.tensors()]), parked


def overwrite(data: Tensor, descriptor: Descriptor, parts: Parts) -> None:
    """Keeps the address, which a CUDA graph may hold. Changes nothing if the stored form is bad."""
    if descriptor.form == PARKED:
        data.copy_(from_stored(parts)[0])
        return
    run(_native.import_stored, data.device, packed_view(data, descriptor), *_operands(parts))
    if descriptor.quantizes_x:  # the form depends on the values, so it goes where every alias of them sees it
        *_, form, _ = run(_native.import_stored, data.device, (None, descriptor), *_operands(parts))
        vars(data)["_form"] = form
    torch.autograd.graph.increment_version(data)


def blank_parts(descriptor: Descriptor, device: torch.device | str | int | None) -> Parts:
    """Uninitialised."""
    kind, shape = descriptor.format, (descriptor.rows, descriptor.columns)
    values_shape, mask_shape = kind.stored_shapes(*shape, descriptor.blocks)
    values = torch.empty(values_shape, dtype=kind.stored_dtype(descriptor.dtype), device=device)
    mask = values.new_empty(mask_shape, dtype=torch.uint8)
    scale_shape, scale_dtype = kind.stored_scale(*shape, descriptor.dtype)
    scale = values.new_empty(scale_shape, dtype=scale_dtype) if kind.rounding else None
    return Parts(
        kind, values, mask, shape, descriptor.dtype, scale, bool(descriptor.quantizes_x), descriptor.experts
    )


def to_stored(data: Tensor, descriptor: Descriptor) -> Parts:
    parts = blank_parts(descriptor, data.device)
    if descriptor.form == PARKED:
        tensors = parts.tensors()
        for tensor, source in zip(tensors, data.split([each.nbytes for each in tensors]), strict=True):
            tensor.view(-1).view(torch.uint8).copy_(source)
    else:
        run(_native.export_stored, data.device, packed_view(data, descriptor), *_operands(parts))
    return parts


def stored_expert(data: Tensor, stack: Descriptor, expert: int) -> Parts:
    """In a kernel form, each expert is a packed weight of its own, so the others need not be read."""
    one = stack._replace(rows=stack.shape[1], experts=0)
    if stack.form != PARKED:
        return to_stored(data.view(stack.experts, len(data) // stack.experts)[expert], one)
    parts = to_stored(data, stack).map(lambda part: part.narrow(0, expert * one.rows, one.rows))
    return parts._replace(shape=one.shape, experts=0)


def _allocate_dense(data: Tensor, fields: Sequence[int]) -> Tensor:
    descriptor = Descriptor(*fields)
    return data.new_empty(descriptor.shape, dtype=descriptor.dtype)


def _unpack(data: Tensor, fields: Sequence[int]) -> Tensor:
    descriptor = Descriptor(*fields)
    if descriptor.form == PARKED:
        return _unpack(*from_stored(to_stored(data.cpu(), descriptor))).to(data.device)
    weight = _allocate_dense(data, descriptor)
    run(_native.unpack, data.device, packed_view(data, descriptor), weight.flatten(0, -2))
    return weight


define_operation("unpack(Tensor data, SymInt[] descriptor) -> Tensor", _unpack, _allocate_dense)
