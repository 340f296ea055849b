"""The packed weight: a tensor that holds the kernel form, and shows the world only the stored form."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsIndex

import torch
import torch._dynamo

from thinmat._backend.runtime import (
    BYTE_DTYPES,
    DTYPE_CODES,
    FLOAT_DTYPES,
    check_float_tensor,
    holding_its_values,
)
from thinmat._ops.prune import PATTERN_CODES, TWO_FOUR, check_weight, pattern_code
from thinmat._weights import kernel_form as _kernel_form
from thinmat._weights.kernel_form import Descriptor, Parts
from thinmat._weights.layout import mask_of_bsr
from thinmat._weights.quantize import NAMES, check_format, values_and_scale
from thinmat._weights.stored import pattern_of, read_stored, write_stored

aten = torch.ops.aten

# Functions of torch that a packed weight serves whole, such as F.linear. Other modules add to it.
FUNCTIONS: dict[object, Callable[..., Any]] = {}


class PackedWeight(torch.Tensor):
    """A sparse [out, in] weight, ready for `thinmat.linear`. Make one with `thinmat.pack`.

    It has the dense weight's shape, type and device. It supports `to`, `clone`, `detach`, `copy_`, slicing,
    pickling and `F.linear`; for anything else, call `unpack` first.
    """

    _data: torch.Tensor
    _descriptor: Descriptor
    _is_slice: bool

    def __new__(cls, data: torch.Tensor, descriptor: Descriptor) -> "PackedWeight":
        shape, dtype = tuple(descriptor[2:4]), _kernel_form.dtype_of(descriptor)
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=data.device)

    def __init__(self, data: torch.Tensor, descriptor: Descriptor) -> None:
        vars(self).update(_data=data, _descriptor=descriptor, _is_slice=False)

    def _fields(self) -> dict[str, Any]:
        """The data and the descriptor, in a dict that is emptied when either changes. See _shortcut.py."""
        new = {"data": self._data, "descriptor": self._descriptor}
        fields: dict[str, Any] = vars(self).setdefault("_lent_fields", new)
        return fields

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("_data", "_descriptor", "__dict__"):  # torch.utils.swap_tensors sets the last
            vars(self).pop("_lent_fields", {}).clear()
        super().__setattr__(name, value)

    @property
    def pattern(self) -> str:
        return next(name for name, code in PATTERN_CODES.items() if code == self._descriptor[0])

    @property
    def value_dtype(self) -> torch.dtype:
        """torch.float8_e4m3fn or torch.int8 for an 8-bit weight, and otherwise `dtype`."""
        return _kernel_form.value_dtype_of(self._descriptor)

    @property
    def quantizes_x(self) -> bool:
        """Whether `linear` rounds x to `value_dtype`."""
        return _kernel_form.quantizes_x(self._descriptor)

    def _format(self) -> str:
        """Such as "2:4", "2:4 fp8" or "2:4 int8 with int8 x"."""
        name = NAMES.get(self.value_dtype, "")
        return f"{self.pattern} {name}".strip() + (f" with {name} x" if self.quantizes_x else "")

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The memory that it really takes."""
        return self._data.numel()

    # The compiler can follow these three only in Python.
    def size(self, dim: int | None = None) -> Any:  # type: ignore[override]
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return 2

    def numel(self) -> int:
        return self._descriptor[2] * self._descriptor[3]

    def unpack(self) -> torch.Tensor:
        """The dense weight, zeros included. 8-bit values are multiplied by their scales."""
        weight: torch.Tensor = torch.ops.thinmat.unpack(self._data, self._descriptor)
        return weight

    def stored(self) -> dict[str, torch.Tensor]:
        """Plain tensors that every later release can read (docs/formats.md)."""
        return write_stored(self._parts())

    def _parts(self) -> Parts:
        return _kernel_form.to_stored(self._data, self._descriptor)

    @staticmethod
    def from_stored(stored: Mapping[str, torch.Tensor]) -> "PackedWeight":
        """Validates what `stored` gave, and packs it on the device of its values."""
        return _from_parts(read_stored(stored))

    @staticmethod
    def from_bsr(weight: torch.Tensor) -> "PackedWeight":
        """Packs one of PyTorch's BSR matrices, whose blocks are square and of size 16, 32, 64 or 128."""
        if not isinstance(weight, torch.Tensor) or weight.layout != torch.sparse_bsr or weight.dim() != 2:
            raise TypeError("weight must be a matrix with the layout torch.sparse_bsr")
        values = weight.detach().values()
        mask = mask_of_bsr(weight.crow_indices(), weight.col_indices(), weight.shape[1] // pattern_of(values))
        return _from_parts(Parts(values, mask.to(torch.uint8), weight.shape, values.dtype))

    def to_bsr(self) -> torch.Tensor:
        """A block weight as one of PyTorch's BSR matrices, whose sizes must be whole blocks."""
        block = self._descriptor[0]
        if block == TWO_FOUR or self.shape[0] % block or self.shape[1] % block:
            raise ValueError(
                f"a BSR tensor is made of whole blocks, and this weight is {self.pattern} {list(self.shape)}"
            )
        values, mask, *_ = self._parts()
        starts = torch.nn.functional.pad(mask.sum(1).cumsum(0), (1, 0))
        with torch.sparse.check_sparse_tensor_invariants():
            return torch.sparse_bsr_tensor(starts, mask.nonzero()[:, 1].contiguous(), values, self.shape)

    def share_memory_(self) -> "PackedWeight":
        self._data.share_memory_()
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({self._format()}, {list(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return restore, (self.stored(), isinstance(self, torch.nn.Parameter))

    def __deepcopy__(self, memo: dict[int, object]) -> torch.Tensor:
        return _maybe_parameter(self.clone(), isinstance(self, torch.nn.Parameter))

    def __tensor_flatten__(self) -> tuple[list[str], Descriptor]:
        return ["_data"], self._descriptor

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, torch.Tensor], descriptor: Descriptor, size: object, stride: object
    ) -> "PackedWeight":
        return PackedWeight(inner["_data"], descriptor)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in FUNCTIONS:
            return FUNCTIONS[func](*args, **(kwargs or {}))
        with torch._C.DisableTorchFunctionSubclass():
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


# To torch.compile it is then an object that holds a plain tensor. A traced subclass would be checked in
# Python before every call, which costs a decoding model a good part of what its sparsity saves.
torch._dynamo.config.nontraceable_tensor_subclasses.add(PackedWeight)


def pack(
    weight: torch.Tensor,
    pattern: str = "2:4",
    *,
    dtype: torch.dtype | None = None,
    scale: torch.Tensor | None = None,
    quantize_x: bool = False,
    x_dtype: torch.dtype | None = None,
) -> PackedWeight:
    """Packs an [out, in] weight that already has the pattern. The result takes no gradient.

    If it does not, a ValueError names the first bad row and columns. On a GPU, this waits for the stream.
    Any weight has "block16" to "block128", which leave out the blocks that are all zero.

    With `dtype` torch.float8_e4m3fn or torch.int8, a 2:4 weight is rounded to 8 bits, with a scale for each
    row. `scale`, one number or one a row, replaces the scales that would fit each row's largest value; a
    weight that is 8-bit already needs it. With `quantize_x`, `linear` also rounds each token to that type.
    `x_dtype` is the type that `linear` takes and gives: by default the weight's, or else bfloat16.
    """
    check_weight(weight, BYTE_DTYPES)
    code, is_quantized = pattern_code(pattern), weight.dtype in BYTE_DTYPES
    dtype = dtype or (weight.dtype if is_quantized else None)
    check_format(pattern, dtype, quantize_x)
    if dtype is None and (scale is not None or x_dtype is not None):
        raise ValueError("scale and x_dtype need an 8-bit weight; give dtype")
    x_dtype = x_dtype or (torch.bfloat16 if is_quantized else weight.dtype)
    if x_dtype not in FLOAT_DTYPES:
        raise TypeError(f"x_dtype is {x_dtype!r}; expected float16, bfloat16 or float32")
    if weight.is_cuda and not _kernel_form.has_kernels(weight.device, x_dtype, code):
        raise TypeError(
            "weight is torch.float32, and a GPU needs float16 or bfloat16; call .half() or .bfloat16()"
        )
    weight = holding_its_values(weight, "weight")
    if dtype is None:
        return PackedWeight(*_kernel_form.from_dense(weight, code))
    values, scale = values_and_scale(weight, dtype, scale)
    return PackedWeight(*_kernel_form.from_quantized(values, scale, x_dtype, bool(quantize_x)))


def pack_like(weight: torch.Tensor, model: PackedWeight) -> PackedWeight:
    """In the pattern of `model`, and its 8-bit format if it has one."""
    dtype = model.value_dtype if model.value_dtype in BYTE_DTYPES else None
    return pack(weight, model.pattern, dtype=dtype, quantize_x=model.quantizes_x)


def zeros(
    rows: int, columns: int, dtype: torch.dtype | None, device: torch.device | str | int | None
) -> PackedWeight:
    like = torch.empty(0, dtype=dtype, device=device)
    check_float_tensor(like, "the weight")
    return _zeroed(_kernel_form.blank_parts((TWO_FOUR, DTYPE_CODES[like.dtype], rows, columns), like.device))


def _zeroed(blank: Parts) -> PackedWeight:
    blank.values.zero_()
    blank.mask.fill_(0x33 if blank.values.dim() == 2 else 0)
    if blank.values.shape[1] % 4:
        blank.mask[:, -1] = 0x03
    if blank.scale is not None:
        blank.scale.fill_(1)
    return _from_parts(blank)


def restore(stored: Mapping[str, torch.Tensor], is_parameter: bool) -> torch.Tensor:
    """Users' pickles name this function, so its module, name and arguments can never change."""
    return _maybe_parameter(PackedWeight.from_stored(stored), is_parameter)


torch.serialization.add_safe_globals([restore])


def fits_in(source: PackedWeight, target: PackedWeight) -> bool:
    """Whether two weights of one shape have the same pattern, number of blocks and 8-bit format."""
    return source.pattern == target.pattern and tuple(source._descriptor[5:]) == tuple(target._descriptor[5:])


def _from_parts(parts: Parts) -> PackedWeight:
    check_float_tensor(parts.values, "the weight", () if parts.scale is None else BYTE_DTYPES)
    if parts.dtype not in FLOAT_DTYPES:
        raise TypeError(f"the weight is {parts.dtype}; expected float16, bfloat16 or float32")
    parts = parts.to(parts.values.device, None)
    if not parts.values.is_meta:
        parts = parts.map(lambda part: holding_its_values(part, "a stored tensor"))
    return PackedWeight(*_kernel_form.from_stored(parts, pattern_of(parts.values)))


def _maybe_parameter(weight: torch.Tensor, is_parameter: bool) -> torch.Tensor:
    return torch.nn.Parameter(weight, requires_grad=False) if is_parameter else weight


def _alias(weight: PackedWeight) -> PackedWeight:
    with torch.inference_mode(weight.is_inference()):  # a view must be of its base's kind
        alias = PackedWeight(weight._data, weight._descriptor)
    alias._is_slice = weight._is_slice
    return alias


def _convert(
    weight: PackedWeight, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: object
) -> PackedWeight:
    return _from_parts(weight._parts().to(device, dtype))


def _zeros_like(
    weight: PackedWeight, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: object
) -> PackedWeight:
    pattern, kind, rows, columns, form, *more = weight._descriptor
    without_blocks = (pattern, kind, rows, columns, form, 0, *more[1:])
    return _zeroed(_kernel_form.blank_parts(without_blocks, device or weight.device).to(None, dtype))


def _copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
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
        has_kernels = _kernel_form.has_kernels(target.device, target.dtype, target._descriptor[0])
        source = pack_like(source.to(target.device if has_kernels else "cpu", target.dtype), target)
    if not fits_in(source, target):
        raise ValueError(
            "copy_ keeps the memory, so both weights need the same pattern and number of blocks, "
            "and the same 8-bit format"
        )
    _kernel_form.overwrite(target._data, target._descriptor, source._parts().to(target.device, target.dtype))
    return target


def _columns_of(parts: Parts, first: int, last: int) -> Parts:
    """`first` is a multiple of 4. The scales stay as they are."""
    begin, end = first // 4, -(-last // 4)
    nibbles = torch.stack([parts.mask & 15, parts.mask >> 4], dim=2).flatten(1)[:, begin:end]
    values = parts.values[:, 2 * begin : 2 * end].clone()
    if last % 4:  # values beyond the cut become padding
        kept_before = sum(nibbles[:, -1:] >> bit & 1 for bit in range(last % 4))
        is_cut = torch.arange(2, device=values.device) >= kept_before
        (values if parts.scale is None else values.view(torch.uint8))[:, -2:].masked_fill_(is_cut, 0)
    nibbles = torch.nn.functional.pad(nibbles, (0, (end - begin) % 2))
    mask = nibbles[:, ::2] | nibbles[:, 1::2] << 4
    return parts._replace(values=values, mask=mask, shape=(len(values), last - first))


def _slice(
    weight: PackedWeight, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> PackedWeight:
    first, last, _ = slice(start, end, step).indices(weight.shape[dim])
    if (first, last, step) == (0, weight.shape[dim], 1):
        return _alias(weight)
    with torch.inference_mode(weight.is_inference()):
        if weight.pattern != "2:4":
            result = pack(aten.slice(weight.unpack(), dim, first, last, step), weight.pattern)
        elif dim % 2 == 0:
            parts = weight._parts().map(lambda part: part[first:last:step])
            result = _from_parts(parts._replace(shape=(len(parts.values), weight.shape[1])))
        elif first % 4 == 0 and step == 1:
            result = _from_parts(_columns_of(weight._parts(), first, max(first, last)))
        else:
            raise ValueError(
                "a slice of a 2:4 weight's columns must start at a multiple of 4, and have a step of 1"
            )
    result._is_slice = True
    return result


def _split(weight: PackedWeight, sizes: int | Sequence[int], dim: int = 0) -> list[PackedWeight]:
    length = weight.shape[dim]
    pieces = torch.empty(length, device="meta").split(sizes if isinstance(sizes, int) else list(sizes))
    return [
        _slice(weight, dim, int(piece.storage_offset()), int(piece.storage_offset()) + len(piece))
        for piece in pieces
    ]


def _set_data(target: PackedWeight, source: torch.Tensor) -> None:
    """`target.data = source`. PyTorch alone would change the wrapper, and leave the old bytes in use."""
    packed = source if isinstance(source, PackedWeight) else pack_like(source, target)
    with torch._C.DisableTorchFunctionSubclass():
        target.data = packed
    target._data, target._descriptor = packed._data, packed._descriptor


FUNCTIONS[torch.Tensor.data.__set__] = _set_data  # type: ignore[attr-defined]

_OPERATIONS: dict[object, Callable[..., Any]] = {
    aten.detach.default: _alias,
    aten.alias.default: _alias,
    aten.clone.default: _convert,
    aten._to_copy.default: _convert,
    aten.empty_like.default: _zeros_like,
    aten.zeros_like.default: _zeros_like,
    aten.copy_.default: _copy,
    aten.slice.Tensor: _slice,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
}
