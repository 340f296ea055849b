"""The product that has no gradients: up to three weights on one x, which may be 8-bit already."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from thinmat._backend import _native
from thinmat._backend.runtime import DTYPE_CODES, define_operation, is_plain_call, run
from thinmat._ops.activations import activation_code
from thinmat._ops.quantize import quantize
from thinmat._weights.formats import EIGHT_BIT, TWO_FOUR, Descriptor
from thinmat._weights.kernel_form import packed_view

MAX_PARTS = 3  # THIN_MAX_PARTS
JOINED_ROWS = 64  # each joined weight but the last has a multiple of this many

_FIELDS = len(Descriptor._fields)
_VALUE_DTYPES = {DTYPE_CODES[dtype]: dtype for dtype in EIGHT_BIT}


def can_fuse(descriptors: Sequence[Sequence[int]], is_gated: bool) -> bool:
    """Whether one kernel takes these weights together."""
    first, *others = map(named, descriptors)
    if first.pattern != TWO_FOUR.code or len(descriptors) > MAX_PARTS:
        return False
    if any(_kind(each) != _kind(first) for each in others):
        return False
    if is_gated:
        return first.rows == others[0].rows
    return all(each.rows % JOINED_ROWS == 0 for each in (first, *others)[:-1])


def _kind(weight: Descriptor) -> tuple[int, ...]:
    values = weight.value_dtype_code, weight.quantizes_x, weight.group_size
    return weight.pattern, weight.dtype_code, weight.columns, *values


def product_of_fields(
    x: Tensor,
    data: Sequence[Tensor],
    descriptors: Sequence[Sequence[int]],
    biases: Sequence[Tensor | None],
    activation: str | None = None,
    is_gated: bool = False,
    x_scale: Tensor | None = None,
    kernel: str | None = None,
) -> Tensor:
    """The weights' results side by side, or if `is_gated`, activation(first) * second."""
    if is_plain_call(x, x_scale, *biases):
        return _product(x, x_scale, data, biases, descriptors, activation, is_gated, kernel)
    first = named(descriptors[0])
    if first.quantizes_x and x_scale is None and x.dtype == first.dtype and torch.compiler.is_compiling():
        x, x_scale = quantize(x, rounded_dtype(first))
    fields = [field for each in descriptors for field in each]
    y: Tensor = torch.ops.thinmat.fused_linear.default(
        x, x_scale, [*data], [*biases], fields, activation, is_gated, kernel
    )
    return y


def named(fields: Sequence[int]) -> Descriptor:
    return fields if type(fields) is Descriptor else Descriptor(*fields)


def allocate_result(
    x: Tensor, data: Tensor, bias: Tensor | None, descriptor: Descriptor, rows: int, is_rounded: bool = False
) -> Tensor:
    """Checks the operands against a weight."""
    shape, dtype, device = list(x.shape), descriptor.dtype, data.device
    if x.dtype != dtype and not is_rounded:
        hint = "; an 8-bit x needs x_scale" if x.dtype in EIGHT_BIT else ""
        raise TypeError(f"x is {x.dtype}, and the weight is {dtype}{hint}")
    if bias is not None and bias.dtype != dtype:
        raise TypeError(f"bias is {bias.dtype}, and the weight is {dtype}")
    if x.device != device:
        raise ValueError(f"x is on {x.device}, and the weight is on {device}")
    if bias is not None and bias.device != device:
        raise ValueError(f"bias is on {bias.device}, and the weight is on {device}")
    if not shape or shape[-1] != descriptor.columns:
        raise ValueError(f"x is {shape}; expected [..., {descriptor.columns}]")
    shape[-1] = rows
    return x.new_empty(*shape, dtype=dtype) if is_rounded else x.new_empty(*shape)


def rounded_dtype(descriptor: Descriptor) -> torch.dtype:
    """Of x, for a weight that quantises it."""
    return _VALUE_DTYPES[int(descriptor.value_dtype_code)]


def check_rounded(x: Tensor, x_scale: Tensor, descriptor: Descriptor) -> None:
    if not descriptor.quantizes_x:
        raise ValueError("x_scale needs a weight that was packed with quantize_x=True")
    if x.dtype != rounded_dtype(descriptor):
        raise TypeError(f"x is {x.dtype}; with x_scale, expected {rounded_dtype(descriptor)}")
    if x_scale.shape not in (x.shape[:-1], (*x.shape[:-1], 1), (), (1,)):
        raise ValueError(f"x_scale is {list(x_scale.shape)}; expected {list(x.shape[:-1])}, or one number")


def _allocate(
    x: Tensor,
    x_scale: Tensor | None,
    data: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    descriptors: Sequence[Descriptor],
    is_gated: bool,
) -> Tensor:
    first = descriptors[0]
    if x_scale is not None:
        check_rounded(x, x_scale, first)
    rows = first.rows if is_gated else sum(each.rows for each in descriptors)
    return allocate_result(x, data[0], biases[0], first, rows, x_scale is not None)


def _product(
    x: Tensor,
    x_scale: Tensor | None,
    data: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    fields: Sequence[Sequence[int]],
    activation: str | None,
    is_gated: bool,
    kernel: str | None,
) -> Tensor:
    descriptors = [*map(named, fields)]
    y, code = _allocate(x, x_scale, data, biases, descriptors, is_gated), activation_code(activation)
    if x_scale is not None:
        x_scale = x_scale.reshape(-1).expand(x.shape[:-1].numel())
    weights = [*map(packed_view, data, descriptors)]
    if len(weights) == 1:
        run(_native.linear, y.device, x, weights[0], y, biases[0], code, x_scale, kernel=kernel)
    else:
        parts = [each for part in zip(weights, biases, strict=True) for each in part]
        run(_native.fused_linear, y.device, x, y, code, x_scale, is_gated, *parts, kernel=kernel)
    return y


def _split(fields: Sequence[int]) -> list[Descriptor]:
    return [Descriptor(*fields[at : at + _FIELDS]) for at in range(0, len(fields), _FIELDS)]


define_operation(
    "fused_linear(Tensor x, Tensor? x_scale, Tensor[] data, Tensor?[] biases, SymInt[] descriptors, "
    "str? activation, bool is_gated, str? kernel) -> Tensor",
    lambda x, x_scale, data, biases, fields, *rest: _product(x, x_scale, data, biases, _split(fields), *rest),
    lambda x, x_scale, data, biases, fields, _, is_gated, __: _allocate(
        x, x_scale, data, biases, _split(fields), is_gated
    ),
)


@torch.library.register_vmap("thinmat::fused_linear")  # type: ignore[untyped-decorator]
def _one_by_one(info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Tensor, int]:
    """What vmap does by itself for an operation that takes no list of tensors."""

    def pick(value: Any, axis: Any, at: int) -> Any:
        if isinstance(axis, list):
            return [pick(*each, at) for each in zip(value, axis, strict=True)]
        return value if axis is None else value.select(axis, at)

    calls = (pick([*arguments], [*axes], at) for at in range(info.batch_size))
    return torch.stack([torch.ops.thinmat.fused_linear.default(*each) for each in calls]), 0
