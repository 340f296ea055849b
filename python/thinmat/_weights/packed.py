"""The packed weight: a tensor that holds the kernel form, and shows the world only the stored form."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from thinmat._backend.checks import check_float_tensor, check_weight, holding_its_values
from thinmat._backend.private import hide_from_compiler, make_wrapper_subclass, without_torch_function
from thinmat._backend.runtime import FLOAT_DTYPES, INT4
from thinmat._weights import kernel_form
from thinmat._weights.formats import (
    EIGHT_BIT,
    ROUNDINGS,
    TWO_FOUR,
    Blocks,
    Descriptor,
    Parts,
    check_stack,
    find_format,
)
from thinmat._weights.masks import mask_of_bsr
from thinmat._weights.quantize import group_size_of, int4_values_and_scale, values_and_scale
from thinmat._weights.stored import format_of_stored, read_stored, write_stored

aten = torch.ops.aten

# Functions of torch that a packed weight serves whole, such as F.linear. Other modules add to it.
FUNCTIONS: dict[object, Callable[..., Any]] = {}


class PackedWeight(Tensor):
    """A sparse [out, in] weight for `thinmat.linear`, or a stack [experts, out, in] for
    `thinmat.grouped_linear`. Make one with `thinmat.pack`.

    It has the dense weight's shape, type and device. It supports `to`, `clone`, `detach`, `copy_`, slicing,
    pickling and `F.linear`; for anything else, call `unpack` first.
    """

    _data: Tensor
    _descriptor: Descriptor
    _is_slice: bool

    def __new__(cls, data: Tensor, descriptor: Descriptor) -> "PackedWeight":
        # To torch.compile it is then an object that holds a plain tensor. A traced subclass would be checked
        # in Python before every call, which costs a decoding model a good part of what its sparsity saves.
        hide_from_compiler(PackedWeight)
        return make_wrapper_subclass(cls, descriptor.shape, dtype=descriptor.dtype, device=data.device)

    def __init__(self, data: Tensor, descriptor: Descriptor) -> None:
        vars(self).update(_data=data, _descriptor=descriptor, _is_slice=False)

    def _fields(self) -> dict[str, Any]:
        """The data and the descriptor, in a dict that is emptied when either changes. See _nn/shortcut.py."""
        new = {"data": self._data, "descriptor": tuple(self._descriptor)}
        fields: dict[str, Any] = vars(self).setdefault("_lent_fields", new)
        return fields

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("_data", "_descriptor", "__dict__"):  # torch.utils.swap_tensors sets the last
            vars(self).pop("_lent_fields", {}).clear()
        super().__setattr__(name, value)

    @property
    def pattern(self) -> str:
        return self._descriptor.format.pattern

    @property
    def value_dtype(self) -> torch.dtype:
        """torch.float8_e4m3fn, torch.int8 or torch.int4 for a quantised weight, and otherwise `dtype`."""
        rounding = self._descriptor.format.rounding
        return rounding.dtype if rounding else self.dtype

    @property
    def quantizes_x(self) -> bool:
        """Whether `linear` rounds x to `value_dtype`."""
        return bool(self._descriptor.quantizes_x)

    @property
    def group_size(self) -> int | None:
        """How many columns of an int4 weight share a scale, or -1 for all. None for other weights."""
        return self._descriptor.group_size or None

    def _format(self) -> str:
        return self._descriptor.format.label(self.quantizes_x)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The memory that it really takes."""
        return self._data.numel()

    # The compiler can follow these three only in Python.
    def size(self, dim: int | None = None) -> Any:  # type: ignore[override]
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return 3 if self._descriptor.experts else 2

    def numel(self) -> int:
        return self._descriptor.rows * self._descriptor.columns

    def unpack(self) -> Tensor:
        """The dense weight, zeros included. Quantised values are multiplied by their scales."""
        weight: Tensor = torch.ops.thinmat.unpack(self._data, self._descriptor)
        return weight

    def stored(self) -> dict[str, Tensor]:
        """Plain tensors that every later release can read (docs/reference/formats.md)."""
        return write_stored(self._parts())

    def _parts(self) -> Parts:
        return kernel_form.to_stored(self._data, self._descriptor)

    @staticmethod
    def from_stored(stored: Mapping[str, Tensor]) -> "PackedWeight":
        """Validates what `stored` gave, and packs it on the device of its values."""
        return from_parts(read_stored(stored))

    @staticmethod
    def from_bsr(weight: Tensor) -> "PackedWeight":
        """Packs one of PyTorch's BSR matrices, whose blocks are square and of size 16, 32, 64 or 128."""
        if not isinstance(weight, Tensor) or weight.layout != torch.sparse_bsr or weight.dim() != 2:
            raise TypeError("weight must be a matrix with the layout torch.sparse_bsr")
        values = weight.detach().values()
        kind = format_of_stored(values)
        mask = mask_of_bsr(weight.crow_indices(), weight.col_indices(), weight.shape[1] // kind.code)
        return from_parts(Parts(kind, values, mask.to(torch.uint8), weight.shape, values.dtype))

    def to_bsr(self) -> Tensor:
        """A block weight as one of PyTorch's BSR matrices, whose sizes must be whole blocks."""
        kind = self._descriptor.format
        if not isinstance(kind, Blocks) or self.shape[0] % kind.code or self.shape[1] % kind.code:
            raise ValueError(
                f"a BSR tensor is made of whole blocks, and this weight is {self.pattern} {list(self.shape)}"
            )
        _, values, mask, *_ = self._parts()
        starts = torch.nn.functional.pad(mask.sum(1).cumsum(0), (1, 0))
        with torch.sparse.check_sparse_tensor_invariants():
            return torch.sparse_bsr_tensor(starts, mask.nonzero()[:, 1].contiguous(), values, self.shape)

    def share_memory_(self) -> "PackedWeight":
        self._data.share_memory_()
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({self._format()}, {list(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return restore_weight, (picklable(self.stored()), isinstance(self, torch.nn.Parameter))

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return maybe_parameter(self.clone(), isinstance(self, torch.nn.Parameter))

    def __tensor_flatten__(self) -> tuple[list[str], Descriptor]:
        return ["_data"], self._descriptor

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], descriptor: Descriptor, size: object, stride: object
    ) -> "PackedWeight":
        return PackedWeight(inner["_data"], descriptor)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in FUNCTIONS:
            return FUNCTIONS[func](*args, **(kwargs or {}))
        with without_torch_function():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        # In inference mode, operations such as `to` arrive before they have been broken down.
        result = _OPERATIONS.get(func, func.decompose)(*args, **(kwargs or {}))
        if result is NotImplemented:
            hint = ", or thinmat.distributed.prepare_for_ddp before DDP" if func is aten.view.default else ""
            raise NotImplementedError(
                f"a PackedWeight does not support {func}; call .unpack() for a dense tensor{hint}"
            )
        return result


def pack(
    weight: Tensor,
    pattern: str = "2:4",
    *,
    dtype: torch.dtype | None = None,
    scale: Tensor | None = None,
    quantize_x: bool = False,
    x_dtype: torch.dtype | None = None,
    group_size: int | None = None,
) -> PackedWeight:
    """Packs an [out, in] weight that already has the pattern. The result takes no gradient.

    If it does not, a ValueError names the first bad row and columns. On a GPU, this waits for the stream.
    Any weight has "block16" to "block128", which leave out the blocks that are all zero.

    With `dtype` torch.float8_e4m3fn or torch.int8, a 2:4 weight is rounded to 8 bits, with a scale for each
    row. `scale`, one number or one a row, replaces the scales that would fit each row's largest value; a
    weight that is 8-bit already needs it. With `quantize_x`, `linear` also rounds each token to that type.
    `x_dtype` is the type that `linear` takes and gives: by default the weight's, or else bfloat16.

    With torch.int4, each `group_size` columns of a row share a scale: 32, 64, 128 (the default), or -1 for
    all. `scale` is then [out, groups], and is kept in `x_dtype`. Values that are int4 already come as int8.

    A 2:4 weight may also be a stack [experts, out, in] of up to 4,096 experts, for `grouped_linear`. Its
    `scale` then starts with the axes [experts, out].
    """
    check_float_tensor(weight, "weight", EIGHT_BIT)
    experts = 0
    if weight.dim() == 3:
        check_stack(find_format(pattern), experts := len(weight))
        if isinstance(scale, Tensor) and scale.shape[:2] == weight.shape[:2]:
            scale = scale.flatten(0, 1)
        weight = weight.flatten(0, 1)
    check_weight(weight, EIGHT_BIT)
    is_quantized = weight.dtype in EIGHT_BIT
    dtype, usual = dtype or (weight.dtype if is_quantized else None), torch.bfloat16
    if dtype == INT4 and scale is not None:
        check_float_tensor(scale, "scale")
        group_size = group_size_of(scale, weight.shape[1]) if group_size is None else group_size
        usual = torch.float16 if scale.dtype == torch.float16 else usual
    kind = find_format(pattern, dtype, quantize_x, group_size)
    if dtype is None and (scale is not None or x_dtype is not None):
        raise ValueError("scale and x_dtype need an 8-bit weight or an int4 one; give dtype")
    x_dtype = x_dtype or (usual if is_quantized else weight.dtype)
    if x_dtype not in FLOAT_DTYPES:
        raise TypeError(f"x_dtype is {x_dtype!r}; expected float16, bfloat16 or float32")
    if weight.is_cuda and not kind.has_kernels(weight.device, x_dtype):
        raise TypeError(
            "weight is torch.float32, and a GPU needs float16 or bfloat16; call .half() or .bfloat16()"
        )
    weight = holding_its_values(weight, "weight")
    operands: tuple[Tensor, ...] = (weight,)
    if kind.group_size:
        operands = int4_values_and_scale(weight, kind.group_size, scale, x_dtype)
    elif dtype is not None:
        operands = values_and_scale(weight, dtype, scale)
    blank = kind.describe(x_dtype, quantizes_x=int(bool(quantize_x)), experts=experts)
    return PackedWeight(*kernel_form.from_dense(blank, *operands))


def pack_like(weight: Tensor, other: PackedWeight) -> PackedWeight:
    """In the pattern of `other`, and its quantised format if it has one."""
    dtype = other.value_dtype if other.value_dtype in ROUNDINGS else None
    return pack(weight, other.pattern, dtype=dtype, quantize_x=other.quantizes_x, group_size=other.group_size)


def zeros(
    rows: int, columns: int, dtype: torch.dtype | None, device: torch.device | str | int | None
) -> PackedWeight:
    like = torch.empty(0, dtype=dtype, device=device)
    check_float_tensor(like, "the weight")
    return _zeroed(kernel_form.blank_parts(TWO_FOUR.describe(like.dtype, rows, columns), like.device))


def _zeroed(blank: Parts) -> PackedWeight:
    blank.values.zero_()
    blank.format.clear_mask(blank)
    if blank.scale is not None:
        blank.scale.fill_(1)
    return from_parts(blank)


def restore_weight(stored: Mapping[str, Tensor], is_parameter: bool) -> Tensor:
    """Users' pickles name this function, so its arguments can never change."""
    if "mode" in stored and stored["values"].dtype == torch.uint8:
        stored = {**stored, "values": stored["values"].view(torch.float8_e4m3fn)}
    return maybe_parameter(PackedWeight.from_stored(stored), is_parameter)


def picklable(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Plain pickle cannot read PyTorch's fp8 tensors back, so they go as bytes."""
    return {
        key: each.view(torch.uint8) if each.dtype == torch.float8_e4m3fn else each
        for key, each in stored.items()
    }


def fits_in(source: PackedWeight, target: PackedWeight) -> bool:
    """Whether two weights of one shape have the same pattern, number of blocks and quantised format."""
    return source._format() == target._format() and source._descriptor.blocks == target._descriptor.blocks


def from_parts(parts: Parts) -> PackedWeight:
    check_float_tensor(parts.values, "the weight", () if parts.scale is None else (*EIGHT_BIT, torch.uint8))
    if parts.dtype not in FLOAT_DTYPES:
        raise TypeError(f"the weight is {parts.dtype}; expected float16, bfloat16 or float32")
    parts = parts.to(parts.values.device, None)
    if not parts.values.is_meta:
        parts = parts.map(lambda part: holding_its_values(part, "a stored tensor"))
    return PackedWeight(*kernel_form.from_stored(parts))


def maybe_parameter(weight: Tensor, is_parameter: bool) -> Tensor:
    return torch.nn.Parameter(weight, requires_grad=False) if is_parameter else weight


def _alias(weight: PackedWeight) -> PackedWeight:
    with torch.inference_mode(weight.is_inference()):  # a view must be of its base's kind
        alias = PackedWeight(weight._data, weight._descriptor)
    alias._is_slice = weight._is_slice
    return alias


def _convert(
    weight: PackedWeight, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: object
) -> PackedWeight:
    return from_parts(weight._parts().to(device, dtype))


def _zeros_like(
    weight: PackedWeight, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: object
) -> PackedWeight:
    without_blocks = weight._descriptor._replace(blocks=0)
    return _zeroed(kernel_form.blank_parts(without_blocks, device or weight.device).to(None, dtype))


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(target, PackedWeight):
        assert isinstance(source, PackedWeight)
        return target.copy_(source.unpack())
    if target._is_slice:
        raise RuntimeError(
            "a slice of a PackedWeight is a copy, so this write would be lost; clone the slice first"
        )
    if source.shape != target.shape:
        raise ValueError(f"cannot copy a {list(source.shape)} weight into a {list(target.shape)} one")
    if not isinstance(source, PackedWeight):
        has_kernels = target._descriptor.format.has_kernels(target.device, target.dtype)
        source = pack_like(source.to(target.device if has_kernels else "cpu", target.dtype), target)
    if not fits_in(source, target):
        raise ValueError(
            "copy_ keeps the memory, so both weights need the same pattern and number of blocks, "
            "and the same 8-bit format or int4 groups"
        )
    kernel_form.overwrite(target._data, target._descriptor, source._parts().to(target.device, target.dtype))
    return target


def _cut(parts: Parts, dim: int, first: int, last: int, step: int) -> Parts | None:
    if not parts.experts or dim == 2:
        return parts.format.cut(parts, min(dim, 1), first, last, step)
    sizes = parts.experts, parts.shape[0] // parts.experts
    experts = len(range(first, last, step)) if dim == 0 else parts.experts
    check_stack(parts.format, experts)
    parts = parts.map(lambda part: aten.slice(part.unflatten(0, sizes), dim, first, last, step).flatten(0, 1))
    return parts._replace(shape=(len(parts.values), parts.shape[1]), experts=experts)


def _select(stack: PackedWeight, dim: int, index: int) -> Any:
    """One expert, as a matrix."""
    whole = stack._descriptor
    if not whole.experts or dim % 3:
        return NotImplemented
    if not -whole.experts <= index < whole.experts:
        raise IndexError(f"there is no expert {index} among {whole.experts}")
    with torch.inference_mode(stack.is_inference()):
        result = from_parts(kernel_form.stored_expert(stack._data, whole, index % whole.experts))
    result._is_slice = True
    return result


def _slice(
    weight: PackedWeight, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> PackedWeight:
    first, last, _ = slice(start, end, step).indices(weight.shape[dim])
    if (first, last, step) == (0, weight.shape[dim], 1):
        return _alias(weight)
    with torch.inference_mode(weight.is_inference()):
        if parts := _cut(weight._parts(), dim % weight.dim(), first, last, step):
            result = from_parts(parts)
        else:
            result = pack_like(aten.slice(weight.unpack(), dim, first, last, step), weight)
    result._is_slice = True
    return result


def _split(weight: PackedWeight, sizes: int | Sequence[int], dim: int = 0) -> list[PackedWeight]:
    length = weight.shape[dim]
    pieces = torch.empty(length, device="meta").split(sizes if isinstance(sizes, int) else list(sizes))
    return [
        _slice(weight, dim, int(piece.storage_offset()), int(piece.storage_offset()) + len(piece))
        for piece in pieces
    ]


def _set_data(target: PackedWeight, source: Tensor) -> None:
    """`target.data = source`. PyTorch alone would change the wrapper, and leave the old bytes in use."""
    packed = source if isinstance(source, PackedWeight) else pack_like(source, target)
    with without_torch_function():
        target.data = packed
    target._data, target._descriptor = packed._data, packed._descriptor


FUNCTIONS[Tensor.data.__set__] = _set_data  # type: ignore[attr-defined]

_OPERATIONS: dict[object, Callable[..., Any]] = {
    aten.detach.default: _alias,
    aten.alias.default: _alias,
    aten.clone.default: _convert,
    aten._to_copy.default: _convert,
    aten.empty_like.default: _zeros_like,
    aten.zeros_like.default: _zeros_like,
    aten.copy_.default: _copy,
    aten.select.int: _select,
    aten.slice.Tensor: _slice,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
}
