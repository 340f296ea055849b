"""The registry of weight formats. A format is a pattern, and perhaps a type that its values are rounded to.

Everything else asks a weight's Format, so a new one is an entry in FORMATS, beside its row in
src/api/weights.c.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from thinmat._backend.runtime import DTYPE_CODES, INT4
from thinmat._weights.masks import BLOCK_SIZES

# The `form` of a weight that no kernel takes, such as 2:4 in fp32 on a GPU. Its bytes are then the stored
# form's, so that `model.cuda().half()` works.
PARKED = 0

MAX_EXPERTS = 4096

WHOLE_ROW = -1
GROUP_SIZES = (128, 64, 32, WHOLE_ROW)  # the columns that share an int4 scale; the first is the default
EIGHT_BIT = (torch.float8_e4m3fn, torch.int8)

_DTYPES_BY_CODE = {code: dtype for dtype, code in DTYPE_CODES.items()}
Shapes = tuple[tuple[int, ...], tuple[int, int]]


def unstacked(shape: Sequence[int], experts: int) -> tuple[int, ...]:
    """[experts * out, ...] as [experts, out, ...], if there are experts."""
    return (experts, shape[0] // experts, *shape[1:]) if experts else tuple(shape)


class Descriptor(NamedTuple):
    """The fields of thin_packed. Give an operation of torch.ops a plain list of them: PyTorch 2.11 cannot
    pass it a named tuple that compiled code made."""

    pattern: int
    dtype_code: int
    rows: int
    columns: int
    form: int = PARKED
    blocks: int = 0
    value_dtype_code: int = 0
    quantizes_x: int = 0
    group_size: int = 0
    experts: int = 0  # of a stack, whose `rows` are those of all its experts

    @property
    def shape(self) -> tuple[int, ...]:
        return unstacked((self.rows, self.columns), self.experts)

    @property
    def dtype(self) -> torch.dtype:
        """Of x and y."""
        return _DTYPES_BY_CODE[int(self.dtype_code)]

    @property
    def format(self) -> "Format":
        return _BY_CODES[self.pattern, self.value_dtype_code, self.group_size]


class Parts(NamedTuple):
    """A weight in the stored form. A stack's experts lie one above the other."""

    format: "Format"
    values: Tensor
    mask: Tensor
    shape: Sequence[int]
    dtype: torch.dtype  # of x and y
    scale: Tensor | None = None  # with rounded values
    quantizes_x: bool = False
    experts: int = 0

    def tensors(self) -> list[Tensor]:
        return [self.values, self.mask, *([] if self.scale is None else [self.scale])]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Parts":
        scale = None if self.scale is None else change(self.scale)
        return self._replace(values=change(self.values), mask=change(self.mask), scale=scale)

    def to(self, device: torch.device | None, dtype: torch.dtype | None) -> "Parts":
        """Rounded values stay as they are, whatever the type of x. int4's scales take that type."""
        values = self.values.to(device, dtype if self.scale is None else None)
        scale = (
            self.scale.to(dtype=dtype) if self.scale is not None and self.format.group_size else self.scale
        )
        return self._replace(values=values, scale=scale, dtype=dtype or self.dtype).map(
            lambda part: part.to(values.device)
        )


@dataclass(frozen=True)
class Rounding:
    """A type that values are rounded to, with a scale for each row, or for each group of its columns."""

    name: str
    dtype: torch.dtype
    limits: tuple[int, int]
    # Where SparseGPT puts a row's largest weight. Its sweep makes weights grow, so it needs room above them.
    sweep_peak: float
    group_size: int = 0  # only int4 has one


@dataclass(frozen=True)
class Format:
    pattern: str
    code: int  # of thin_pattern
    rounding: Rounding | None = None
    version: int = 1  # of its stored form (docs/reference/formats.md)
    gpu_dtypes: ClassVar[tuple[torch.dtype, ...]] = (torch.float16, torch.bfloat16)

    def describe(self, dtype: torch.dtype, rows: int = 0, columns: int = 0, **fields: int) -> Descriptor:
        fields |= {"value_dtype_code": self.value_code, "group_size": self.group_size}
        return Descriptor(self.code, DTYPE_CODES[dtype], rows, columns, **fields)

    def label(self, quantizes_x: bool) -> str:
        """Such as "2:4", "2:4 fp8" or "2:4 int8 with int8 x"."""
        name = self.rounding.name if self.rounding else ""
        return f"{self.pattern} {name}".strip() + (f" with {name} x" if quantizes_x else "")

    @property
    def group_size(self) -> int:
        return self.rounding.group_size if self.rounding else 0

    @property
    def value_code(self) -> int:
        return DTYPE_CODES[self.rounding.dtype] if self.rounding else 0

    def has_kernels(self, device: torch.device, dtype: torch.dtype) -> bool:
        return device.type == "cpu" or (device.type == "cuda" and dtype in self.gpu_dtypes)

    def holds(self, values: Tensor) -> bool:
        """Whether stored values of this format's version are this format's."""
        raise NotImplementedError

    def stored_shapes(self, rows: int, columns: int, blocks: int) -> Shapes:
        """Of the values, and of the mask."""
        raise NotImplementedError

    def stored_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Of the values, given that of x."""
        return self.rounding.dtype if self.rounding else dtype

    def stored_scale(
        self, rows: int, columns: int, dtype: torch.dtype
    ) -> tuple[tuple[int, ...], torch.dtype]:
        """The shape and the type of the scale, if the values are rounded."""
        return (rows,), torch.float32

    def clear_mask(self, blank: Parts) -> None:
        """Writes the mask of a weight of zeros."""
        blank.mask.zero_()

    def cut(self, parts: Parts, dim: int, first: int, last: int, step: int) -> Parts | None:
        """A slice of the stored form. None if the weight must be unpacked for that."""
        return None

    def join(self, pieces: Sequence[Parts]) -> Parts | None:
        """Weights that differ only in their rows, one above the other. None if they must be unpacked."""
        return None


class TwoFour(Format):
    def holds(self, values: Tensor) -> bool:
        return values.dim() != 3 and (not self.rounding or values.dtype == self.stored_dtype(values.dtype))

    def stored_shapes(self, rows: int, columns: int, blocks: int) -> Shapes:
        return (rows, 2 * -(-columns // 4)), (rows, -(-columns // 8))

    def clear_mask(self, blank: Parts) -> None:
        blank.mask.fill_(0x33)
        if -(-blank.shape[1] // 4) % 2:  # the last byte has only one group
            blank.mask[:, -1] = 0x03

    def cut(self, parts: Parts, dim: int, first: int, last: int, step: int) -> Parts:
        if dim == 0:
            parts = parts.map(lambda part: part[first:last:step])
            return parts._replace(shape=(len(parts.values), parts.shape[1]))
        if first % 4 or step != 1:
            raise ValueError(
                "a slice of a 2:4 weight's columns must start at a multiple of 4, and have a step of 1"
            )
        return self._columns(parts, first, max(first, last))

    def _columns(self, parts: Parts, first: int, last: int) -> Parts:
        return _columns_of(parts, first, last)

    def join(self, pieces: Sequence[Parts]) -> Parts:
        values, mask, *scale = map(torch.cat, zip(*(each.tensors() for each in pieces), strict=True))
        shape = len(values), pieces[0].shape[1]
        return pieces[0]._replace(values=values, mask=mask, shape=shape, scale=scale[0] if scale else None)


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


class TwoFourInt4(TwoFour):
    """A byte holds a group's two values. The scales have the type of x."""

    def label(self, quantizes_x: bool) -> str:
        groups = "by rows" if self.group_size == WHOLE_ROW else f"in groups of {self.group_size}"
        return f"{super().label(quantizes_x)} {groups}"

    def stored_shapes(self, rows: int, columns: int, blocks: int) -> Shapes:
        return (rows, -(-columns // 4)), (rows, -(-columns // 8))

    def stored_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.uint8

    def stored_scale(
        self, rows: int, columns: int, dtype: torch.dtype
    ) -> tuple[tuple[int, ...], torch.dtype]:
        return (rows, scales_along(columns, self.group_size)), dtype

    def _columns(self, parts: Parts, first: int, last: int) -> Parts:
        """A slice that starts inside a group gets smaller groups, with the same scales repeated."""
        kind, scale = parts.format, parts.scale
        assert scale is not None
        if self.group_size != WHOLE_ROW:
            if (size := math.gcd(first, self.group_size)) not in GROUP_SIZES:
                raise ValueError("a slice of an int4 weight's columns must start at a multiple of 32")
            kind = find_format(self.pattern, INT4, group_size=size)
            scale = scale.repeat_interleave(self.group_size // size, 1)[:, first // size : -(-last // size)]
        apart = torch.stack([parts.values & 15, parts.values >> 4], dim=2).flatten(1)
        cut = _columns_of(parts._replace(values=apart), first, last)
        return cut._replace(format=kind, values=cut.values[:, ::2] | cut.values[:, 1::2] << 4, scale=scale)


def scales_along(columns: int, group_size: int) -> int:
    return 1 if group_size == WHOLE_ROW else -(-columns // group_size)


class Blocks(Format):
    """Its code is the block size."""

    gpu_dtypes = (*Format.gpu_dtypes, torch.float32)

    def holds(self, values: Tensor) -> bool:
        return values.shape[1:] == (self.code, self.code)

    def stored_shapes(self, rows: int, columns: int, blocks: int) -> Shapes:
        return (blocks, self.code, self.code), (-(-rows // self.code), -(-columns // self.code))


TWO_FOUR = TwoFour("2:4", 1)
FORMATS: list[Format] = [
    TWO_FOUR,
    TwoFour("2:4", 1, Rounding("fp8", torch.float8_e4m3fn, (-448, 448), 224.0), version=2),
    TwoFour("2:4", 1, Rounding("int8", torch.int8, (-128, 127), 112.0), version=2),
    *(TwoFourInt4("2:4", 1, Rounding("int4", INT4, (-8, 7), 8.0, size), version=3) for size in GROUP_SIZES),
    *(Blocks(f"block{size}", size) for size in BLOCK_SIZES),
]

PATTERNS = {each.pattern: each for each in FORMATS if not each.rounding}
ROUNDINGS = {
    each.rounding.dtype: each.rounding
    for each in FORMATS
    if each.rounding and each.group_size in (0, GROUP_SIZES[0])
}
_BY_CODES = {(each.code, each.value_code, each.group_size): each for each in FORMATS}


def find_format(
    pattern: str, dtype: torch.dtype | None = None, quantize_x: bool = False, group_size: int | None = None
) -> Format:
    """Checks what a user asked for. `dtype` is that of the values, if they are to be rounded."""
    if pattern not in PATTERNS:
        raise ValueError(f"pattern is {pattern!r}; expected one of {list(PATTERNS)}")
    if dtype is not None and dtype not in ROUNDINGS:
        raise ValueError(f"dtype is {dtype!r}; expected {' or '.join(map(str, ROUNDINGS))}")
    if quantize_x and dtype not in EIGHT_BIT:
        raise ValueError(f"quantize_x needs an 8-bit weight; give dtype={' or '.join(map(str, EIGHT_BIT))}")
    check_group_size(dtype, group_size)
    if dtype is None:
        return PATTERNS[pattern]
    size = group_size or ROUNDINGS[dtype].group_size
    if found := _BY_CODES.get((PATTERNS[pattern].code, DTYPE_CODES[dtype], size)):
        return found
    raise ValueError(f"pattern is {pattern!r}, and only 2:4 takes 8-bit values or int4 ones")


def check_stack(kind: Format, experts: int) -> None:
    if not isinstance(kind, TwoFour):
        raise ValueError(f"pattern is {kind.pattern!r}, and a stack of experts must be 2:4")
    if not 1 <= experts <= MAX_EXPERTS:
        raise ValueError(f"the stack has {experts} experts; expected 1 to {MAX_EXPERTS}")


def check_group_size(dtype: torch.dtype | None, group_size: int | None) -> None:
    if group_size is not None and dtype != INT4:
        raise ValueError("a group size is only for the dtype int4")
    if group_size not in (None, *GROUP_SIZES):
        raise ValueError(f"group_size is {group_size!r}; expected 32, 64, 128, or -1 for whole rows")


# By the names that commands take and show.
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
DTYPES |= {each.name: dtype for dtype, each in ROUNDINGS.items()}


def name_of(dtype: torch.dtype | None) -> str:
    return next((name for name, each in DTYPES.items() if each == dtype), str(dtype))
