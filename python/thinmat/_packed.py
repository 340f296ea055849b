"""The packed weight: a tensor that holds the kernel form, and shows the world only the stored form."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsIndex

import torch

from thinmat import _kernel_form
from thinmat._block_layout import BLOCK_SIZES, mask_of_bsr
from thinmat._kernel_form import Descriptor
from thinmat._prune import PATTERN_CODES, TWO_FOUR, check_weight, pattern_code
from thinmat._runtime import check_float_tensor, holding_its_values

STORED_VERSION = 1
STORED_KEYS = ("values", "mask", "shape", "version")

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
        self._data, self._descriptor, self._is_slice = data, descriptor, False

    @property
    def pattern(self) -> str:
        return next(name for name, code in PATTERN_CODES.items() if code == self._descriptor[0])

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The memory that it really takes."""
        return self._data.numel()

    def unpack(self) -> torch.Tensor:
        """The dense weight, zeros included."""
        weight: torch.Tensor = torch.ops.thinmat.unpack(self._data, self._descriptor)
        return weight

    def stored(self) -> dict[str, torch.Tensor]:
        """Plain tensors that every later release can read (docs/formats.md)."""
        values, mask = _kernel_form.to_stored(self._data, self._descriptor)
        shape, version = (
            torch.tensor(numbers, device="cpu") for numbers in (self._descriptor[2:4], [STORED_VERSION])
        )
        return {"values": values, "mask": mask, "shape": shape, "version": version}

    @staticmethod
    def from_stored(stored: Mapping[str, torch.Tensor]) -> "PackedWeight":
        """Validates what `stored` gave, and packs it on the device of its values."""
        return _from_parts(*read_stored(stored))

    @staticmethod
    def from_bsr(weight: torch.Tensor) -> "PackedWeight":
        """Packs one of PyTorch's BSR matrices, whose blocks are square and of size 16, 32, 64 or 128."""
        if not isinstance(weight, torch.Tensor) or weight.layout != torch.sparse_bsr or weight.dim() != 2:
            raise TypeError("weight must be a matrix with the layout torch.sparse_bsr")
        values = weight.detach().values()
        mask = mask_of_bsr(
            weight.crow_indices(), weight.col_indices(), weight.shape[1] // _pattern_of(values)
        )
        return _from_parts(values, mask.to(torch.uint8), weight.shape)

    def to_bsr(self) -> torch.Tensor:
        """A block weight as one of PyTorch's BSR matrices, whose sizes must be whole blocks."""
        block = self._descriptor[0]
        if block == TWO_FOUR or self.shape[0] % block or self.shape[1] % block:
            raise ValueError(
                f"a BSR tensor is made of whole blocks, and this weight is {self.pattern} {list(self.shape)}"
            )
        values, mask = _kernel_form.to_stored(self._data, self._descriptor)
        starts = torch.nn.functional.pad(mask.sum(1).cumsum(0), (1, 0))
        with torch.sparse.check_sparse_tensor_invariants():
            return torch.sparse_bsr_tensor(starts, mask.nonzero()[:, 1].contiguous(), values, self.shape)

    def share_memory_(self) -> "PackedWeight":
        self._data.share_memory_()
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({self.pattern}, {list(self.shape)}, dtype={self.dtype}, device={self.device})"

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
            raise NotImplementedError(
                f"a PackedWeight does not support {func}; call .unpack() for a dense tensor"
            )
        return result


def pack(weight: torch.Tensor, pattern: str = "2:4") -> PackedWeight:
    """Packs an [out, in] weight that already has the pattern. The result takes no gradient.

    If it does not, a ValueError names the first bad row and columns. On a GPU, this waits for the stream.
    Any weight has "block16" to "block128", which leave out the blocks that are all zero.
    """
    check_weight(weight)
    if weight.is_cuda and not _kernel_form.has_kernels(weight.device, weight.dtype, pattern_code(pattern)):
        raise TypeError(
            "weight is torch.float32, and a GPU needs float16 or bfloat16; call .half() or .bfloat16()"
        )
    return PackedWeight(*_kernel_form.from_dense(holding_its_values(weight, "weight"), pattern_code(pattern)))


def zeros(
    rows: int,
    columns: int,
    dtype: torch.dtype | None,
    device: torch.device | str | int | None,
    pattern: int = TWO_FOUR,
) -> PackedWeight:
    values_shape, mask_shape = _kernel_form.stored_shapes(pattern, rows, columns)
    values = torch.zeros(values_shape, dtype=dtype, device=device)
    mask = torch.full(mask_shape, 0x33 if pattern == TWO_FOUR else 0, dtype=torch.uint8, device=device)
    if values_shape[1] % 4:
        mask[:, -1] = 0x03
    return _from_parts(values, mask, (rows, columns))


def restore(stored: Mapping[str, torch.Tensor], is_parameter: bool) -> torch.Tensor:
    """Users' pickles name this function, so its module, name and arguments can never change."""
    return _maybe_parameter(PackedWeight.from_stored(stored), is_parameter)


torch.serialization.add_safe_globals([restore])


def read_stored(stored: Mapping[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor, tuple[int, int]]:
    """Checks everything but the mask's bits. Returns the values, the mask and the shape."""
    version = stored.get("version")
    if isinstance(version, torch.Tensor) and version.tolist() != [STORED_VERSION]:
        raise ValueError(
            f"the stored weight has version {version.tolist()}, "
            f"and this release reads [{STORED_VERSION}]; upgrade thinmat"
        )
    if missing := [key for key in STORED_KEYS if not isinstance(stored.get(key), torch.Tensor)]:
        raise ValueError(f"the stored weight lacks the tensors {missing}")
    values, mask, shape = stored["values"], stored["mask"], stored["shape"]
    if shape.dtype != torch.int64 or shape.shape != (2,) or min(shape.tolist()) < 0:
        raise ValueError("the stored shape must be two int64 sizes")
    rows, columns = shape.tolist()
    expected = _kernel_form.stored_shapes(_pattern_of(values), rows, columns, *values.shape[:1])
    if (values.shape, mask.shape) != expected or mask.dtype != torch.uint8:
        raise ValueError(
            f"a [{rows}, {columns}] weight needs values {list(expected[0])} "
            f"and a uint8 mask {list(expected[1])}; "
            f"got {list(values.shape)} and {mask.dtype} {list(mask.shape)}"
        )
    return values, mask, (rows, columns)


def _pattern_of(values: torch.Tensor) -> int:
    """Stored values are a matrix for 2:4, and otherwise a list of blocks."""
    if values.dim() != 3:
        return TWO_FOUR
    if values.shape[1] != values.shape[2] or values.shape[1] not in BLOCK_SIZES:
        raise ValueError(f"the blocks are {list(values.shape[1:])}; expected squares of 16, 32, 64 or 128")
    return values.shape[1]


def fits_in(source: PackedWeight, target: PackedWeight) -> bool:
    """Whether two weights of one shape have the same pattern and number of blocks."""
    return source.pattern == target.pattern and tuple(source._descriptor[5:]) == tuple(target._descriptor[5:])


def _from_parts(values: torch.Tensor, mask: torch.Tensor, shape: Sequence[int]) -> PackedWeight:
    check_float_tensor(values, "the weight")
    mask = mask.to(values.device)
    if not values.is_meta:
        values, mask = holding_its_values(values, "values"), holding_its_values(mask, "mask")
    return PackedWeight(*_kernel_form.from_stored(values, mask, shape, _pattern_of(values)))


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
    values, mask = _kernel_form.to_stored(weight._data, weight._descriptor)
    return _from_parts(values.to(device, dtype), mask, weight.shape)


def _zeros_like(
    weight: PackedWeight, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: object
) -> PackedWeight:
    return zeros(
        weight.shape[0],
        weight.shape[1],
        dtype or weight.dtype,
        device or weight.device,
        weight._descriptor[0],
    )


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
        source = pack(source.to(target.device if has_kernels else "cpu", target.dtype), target.pattern)
    if not fits_in(source, target):
        raise ValueError("copy_ keeps the memory, so both weights need the same pattern and number of blocks")
    values, mask = _kernel_form.to_stored(source._data, source._descriptor)
    _kernel_form.overwrite(
        target._data, target._descriptor, values.to(target.device, target.dtype), mask.to(target.device)
    )
    return target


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
            values, mask = (
                part[first:last:step] for part in _kernel_form.to_stored(weight._data, weight._descriptor)
            )
            result = _from_parts(values, mask, (len(values), weight.shape[1]))
        elif first % 4 == 0 and step == 1:
            result = pack(weight.unpack()[:, first:last], weight.pattern)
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
    packed = source if isinstance(source, PackedWeight) else pack(source, target.pattern)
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
