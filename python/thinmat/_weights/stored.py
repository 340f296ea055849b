"""The stored form as a dict of plain tensors (docs/formats.md)."""

from collections.abc import Mapping

import torch

from thinmat._backend.runtime import BYTE_DTYPES, DTYPE_CODES, FLOAT_DTYPES
from thinmat._ops.prune import TWO_FOUR
from thinmat._weights.kernel_form import Parts, stored_shapes
from thinmat._weights.layout import BLOCK_SIZES

# Version 2 is for 8-bit values. Other weights keep version 1, which more releases can read.
KEYS_OF_VERSION = {
    1: ("values", "mask", "shape", "version"),
    2: ("values", "mask", "shape", "version", "scale", "mode"),
}
STORED_KEYS = KEYS_OF_VERSION[2]

_MODES = {(DTYPE_CODES[dtype], int(flag)): (dtype, flag) for dtype in FLOAT_DTYPES for flag in (False, True)}


def write_stored(parts: Parts) -> dict[str, torch.Tensor]:
    def numbers(*values: int) -> torch.Tensor:
        return torch.tensor(values, device="cpu")

    stored = {
        "values": parts.values,
        "mask": parts.mask,
        "shape": numbers(*parts.shape),
        "version": numbers(1),
    }
    if parts.scale is None:
        return stored
    mode = numbers(DTYPE_CODES[parts.dtype], int(parts.quantizes_x))
    return stored | {"version": numbers(2), "scale": parts.scale, "mode": mode}


def read_stored(stored: Mapping[str, torch.Tensor]) -> Parts:
    """Checks everything but the contents of the values, the mask and the scale."""
    version = stored.get("version")
    number = version.tolist() if isinstance(version, torch.Tensor) else [1]
    if number not in ([1], [2]):
        raise ValueError(
            f"the stored weight has version {number}, and this release reads [1] and [2]; upgrade thinmat"
        )
    if missing := [
        key for key in KEYS_OF_VERSION[number[0]] if not isinstance(stored.get(key), torch.Tensor)
    ]:
        raise ValueError(f"the stored weight lacks the tensors {missing}")
    values, mask, shape = stored["values"], stored["mask"], stored["shape"]
    if shape.dtype != torch.int64 or shape.shape != (2,) or min(shape.tolist()) < 0:
        raise ValueError("the stored shape must be two int64 sizes")
    rows, columns = shape.tolist()
    expected = stored_shapes(pattern_of(values), rows, columns, *values.shape[:1])
    if (values.shape, mask.shape) != expected or mask.dtype != torch.uint8:
        raise ValueError(
            f"a [{rows}, {columns}] weight needs values {list(expected[0])} "
            f"and a uint8 mask {list(expected[1])}; "
            f"got {list(values.shape)} and {mask.dtype} {list(mask.shape)}"
        )
    if number == [1]:
        return Parts(values, mask, (rows, columns), values.dtype)

    scale, mode = stored["scale"], _MODES.get(tuple(stored["mode"].flatten()[:3].tolist()))
    if values.dtype not in BYTE_DTYPES or values.dim() != 2:
        raise ValueError(
            f"version 2 holds 2:4 values in fp8 or int8; got {values.dtype} {list(values.shape)}"
        )
    if scale.dtype != torch.float32 or scale.shape != (rows,):
        raise ValueError(f"the stored scale is {scale.dtype} {list(scale.shape)}; expected float32 [{rows}]")
    if mode is None:
        raise ValueError("the stored mode must be a type from 1 to 3, and then 0 or 1")
    return Parts(values, mask, (rows, columns), mode[0], scale, mode[1])


def pattern_of(values: torch.Tensor) -> int:
    """Stored values are a matrix for 2:4, and otherwise a list of blocks."""
    if values.dim() != 3:
        return TWO_FOUR
    if values.shape[1] != values.shape[2] or values.shape[1] not in BLOCK_SIZES:
        raise ValueError(f"the blocks are {list(values.shape[1:])}; expected squares of 16, 32, 64 or 128")
    return values.shape[1]
