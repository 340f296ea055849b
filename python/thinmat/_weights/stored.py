"""The stored form as a dict of plain tensors (docs/reference/formats.md)."""

from collections.abc import Mapping

import torch
from torch import Tensor

from thinmat._backend.runtime import DTYPE_CODES, FLOAT_DTYPES, INT4
from thinmat._weights.formats import FORMATS, Format, Parts, check_stack, find_format, unstacked

# Version 2 is for 8-bit values, and 3 for int4. Other weights keep version 1, which more releases can read.
KEYS_OF_VERSION = {
    1: ("values", "mask", "shape", "version"),
    2: ("values", "mask", "shape", "version", "scale", "mode"),
    3: ("values", "mask", "shape", "version", "scale", "group_size"),
}
STORED_KEYS = (*KEYS_OF_VERSION[2], "group_size")

_MODES = {(DTYPE_CODES[dtype], int(flag)): (dtype, flag) for dtype in FLOAT_DTYPES for flag in (False, True)}


def write_stored(parts: Parts) -> dict[str, Tensor]:
    def numbers(*values: int) -> Tensor:
        return torch.tensor(values, device="cpu")

    shape = unstacked(parts.shape, parts.experts)
    if parts.experts:
        parts = parts.map(lambda part: part.unflatten(0, shape[:2]))
    stored = {"values": parts.values, "mask": parts.mask, "shape": numbers(*shape)}
    stored["version"] = numbers(parts.format.version)
    if parts.scale is not None and parts.format.group_size:
        stored |= {"scale": parts.scale, "group_size": numbers(parts.format.group_size)}
    elif parts.scale is not None:
        stored |= {"scale": parts.scale, "mode": numbers(DTYPE_CODES[parts.dtype], int(parts.quantizes_x))}
    return stored


def is_complete(stored: Mapping[str, Tensor]) -> bool:
    """Whether `read_stored` needs no further tensor. It needs none to refuse an unknown version."""
    if "version" not in stored:
        return False
    needed = (keys for number, keys in KEYS_OF_VERSION.items() if stored["version"].tolist() == [number])
    return stored.keys() >= set(next(needed, ()))


def read_stored(stored: Mapping[str, Tensor]) -> Parts:
    """Checks everything but the contents of the values, the mask and the scale."""
    version = stored.get("version")
    number = version.tolist() if isinstance(version, Tensor) else [1]
    if number not in ([1], [2], [3]):
        raise ValueError(
            f"the stored weight has version {number}, and this release reads [1] to [3]; upgrade thinmat"
        )
    if missing := [key for key in KEYS_OF_VERSION[number[0]] if not isinstance(stored.get(key), Tensor)]:
        raise ValueError(f"the stored weight lacks the tensors {missing}")
    values, mask, shape = stored["values"], stored["mask"], stored["shape"]
    if shape.dtype != torch.int64 or shape.shape not in ((2,), (3,)) or min(shape.tolist()) < 0:
        raise ValueError("the stored shape must be two int64 sizes, or three for a stack of experts")
    if len(shape) == 3:
        return _read_stack(stored, *shape.tolist())
    rows, columns = shape.tolist()
    kind = _int4_format(stored) if number == [3] else format_of_stored(values, number[0])
    expected = kind.stored_shapes(rows, columns, len(values) if values.dim() else 0)
    if (values.shape, mask.shape) != expected or mask.dtype != torch.uint8:
        raise ValueError(
            f"a [{rows}, {columns}] weight needs values {list(expected[0])} "
            f"and a uint8 mask {list(expected[1])}; "
            f"got {list(values.shape)} and {mask.dtype} {list(mask.shape)}"
        )
    if not kind.rounding:
        return Parts(kind, values, mask, (rows, columns), values.dtype)

    scale = stored["scale"]
    sizes, dtype = kind.stored_scale(
        rows, columns, scale.dtype if scale.dtype in FLOAT_DTYPES else torch.bfloat16
    )
    if (scale.shape, scale.dtype) != (sizes, dtype):
        wanted = f"{str(dtype).removeprefix('torch.')} {list(sizes)}"
        raise ValueError(f"the stored scale is {scale.dtype} {list(scale.shape)}; expected {wanted}")
    if kind.group_size:
        return Parts(kind, values, mask, (rows, columns), dtype, scale)
    if (mode := _MODES.get(tuple(stored["mode"].flatten()[:3].tolist()))) is None:
        raise ValueError("the stored mode must be a type from 1 to 3, and then 0 or 1")
    return Parts(kind, values, mask, (rows, columns), mode[0], scale, mode[1])


def _read_stack(stored: Mapping[str, Tensor], experts: int, rows: int, columns: int) -> Parts:
    flat = {**stored, "shape": torch.tensor([experts * rows, columns], device="cpu")}
    for key in sorted(stored.keys() & {"values", "mask", "scale"}):
        if stored[key].shape[:2] != (experts, rows):
            raise ValueError(
                f"the stored {key} is {list(stored[key].shape)}; expected [{experts}, {rows}, ...]"
            )
        flat[key] = stored[key].flatten(0, 1)
    parts = read_stored(flat)
    check_stack(parts.format, experts)
    return parts._replace(experts=experts)


def _int4_format(stored: Mapping[str, Tensor]) -> Format:
    values, size = stored["values"], stored["group_size"]
    if size.dtype != torch.int64 or size.shape != (1,):
        raise ValueError("the stored group_size must be one int64")
    if values.dtype != torch.uint8:
        raise ValueError(f"version 3 holds int4 values in uint8; got {values.dtype}")
    return find_format("2:4", INT4, group_size=int(size))


def format_of_stored(values: Tensor, version: int = 1) -> Format:
    """Versions 1 and 2 do not name their format, so each format of that version is asked."""
    for each in FORMATS:
        if each.version == version and each.holds(values):
            return each
    if version == 1:
        raise ValueError(f"the blocks are {list(values.shape[1:])}; expected squares of 16, 32, 64 or 128")
    raise ValueError(f"version 2 holds 2:4 values in fp8 or int8; got {values.dtype} {list(values.shape)}")
