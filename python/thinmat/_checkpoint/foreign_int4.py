"""Reading the int4 weights of compressed-tensors, in its formats pack-quantized and marlin-24."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from thinmat._backend.runtime import FLOAT_DTYPES
from thinmat._checkpoint.shards import Shards
from thinmat._weights.formats import GROUP_SIZES
from thinmat._weights.quantize import group_size_of

FORMATS = ("pack-quantized", "marlin-24")
COMPANIONS = ("weight_shape", "weight_g_idx", "scale_packed", "meta")  # of a weight_packed

HAS_ZERO_POINTS = "with a zero point, a pruned weight would not be zero"
IS_REORDERED = "its columns are reordered (actorder), so a group's columns are not neighbours"


def check_scheme(weights: Mapping[str, Any]) -> None:
    """Of a config group whose format is one of FORMATS."""
    if (bits := weights.get("num_bits", 8)) != 4 or weights.get("type", "int") != "int":
        kind = f"{bits}-bit {weights.get('type', 'int')}"
        raise ValueError(f"config.json has packed {kind} weights, and thinmat reads only 4-bit int ones")
    if not weights.get("symmetric", True):
        raise ValueError(f"config.json has asymmetric weights: {HAS_ZERO_POINTS}")
    if weights.get("actorder") in (True, "group", "dynamic"):
        raise ValueError(f"config.json: {IS_REORDERED}")
    if (size := weights.get("group_size")) not in (None, *GROUP_SIZES) or weights.get("block_structure"):
        found = weights.get("block_structure") or size
        raise ValueError(f"config.json has groups of {found}; thinmat reads 32, 64, 128 or whole rows")


def _nibbles(words: Tensor) -> Tensor:
    """As int8, from the lowest bits of each row's first word."""
    as_bytes = words.contiguous().view(torch.uint8)
    return torch.stack([as_bytes & 15, as_bytes >> 4], -1).flatten(1).view(torch.int8)


def _matrix(shards: Shards, key: str, *dtypes: torch.dtype) -> Tensor:
    if key not in shards:
        raise ValueError(f"the checkpoint lacks {key}")
    if (tensor := shards[key]).dtype not in dtypes or tensor.dim() != 2 or not tensor.numel():
        expected = " or ".join(map(str, dtypes))
        raise shards.fault(key, f"it is {tensor.dtype} {list(tensor.shape)}; expected a matrix of {expected}")
    return tensor


def _read_plain(shards: Shards, stem: str, words: Tensor) -> tuple[Tensor, Tensor]:
    """Each row has all its values, plus 8, in order."""
    if (key := f"{stem}.weight_shape") not in shards:
        raise ValueError(f"the checkpoint lacks {key}")
    shape = shards[key].flatten().long().tolist()
    if len(shape) != 2 or words.shape != (shape[0], -(-shape[1] // 8)):
        raise shards.fault(key, f"{shape} does not fit a weight_packed of {list(words.shape)}")
    return _nibbles(words)[:, : shape[1]] - 8, _matrix(shards, f"{stem}.weight_scale", *FLOAT_DTYPES)


def _read_marlin(shards: Shards, stem: str, words: Tensor) -> tuple[Tensor, Tensor]:
    """Values and metadata lie as a kernel's threads load them, which permutes the digits of their indices."""
    rows, columns = words.shape[1] // 2, 32 * len(words)
    meta = _matrix(shards, f"{stem}.meta", torch.int16)
    if words.shape[1] % 128 or meta.shape != words.shape:
        raise shards.fault(f"{stem}.meta", f"it does not fit a 4-bit weight_packed of {list(words.shape)}")
    kept = _nibbles(words).view(-1, rows // 64, 8, 4, 4, 2, 2, 2).permute(1, 2, 6, 4, 0, 7, 3, 5)
    meta = meta.view(-1, rows // 64, 2, 8, 2, 2, 2).permute(1, 3, 6, 2, 4, 0, 5)
    pairs = _nibbles(meta.reshape(rows, -1))
    first, second = (pairs & 3)[..., None], (pairs >> 2)[..., None]
    if (first >= second).any():
        raise shards.fault(f"{stem}.meta", "a group's two indices do not rise")
    kept, place = kept.reshape(rows, -1, 2) - 8, torch.arange(4, dtype=torch.int8)
    values = (first == place) * kept[..., :1] + (second == place) * kept[..., 1:]

    scale = _matrix(shards, f"{stem}.scale_packed", *FLOAT_DTYPES)
    if scale.shape[1] != rows:
        raise shards.fault(f"{stem}.scale_packed", f"it is {list(scale.shape)}; expected [groups, {rows}]")
    if len(scale) > 2:  # the writer counts kept columns, so it takes two groups for one, and leaves them be
        scale = scale.view(len(scale), -1, 4, 2).transpose(2, 3).flatten(1)
    return values.view(rows, columns), scale.t()


def read(shards: Shards, stem: str) -> tuple[Tensor, Tensor]:
    """A layer's values, [out, in] in int8, and its scales, [out, groups]."""
    if (key := f"{stem}.weight_zero_point") in shards and shards[key].any():
        raise shards.fault(key, HAS_ZERO_POINTS)
    if (key := f"{stem}.weight_g_idx") in shards and (shards[key].flatten().diff() < 0).any():
        raise shards.fault(key, IS_REORDERED)
    words, is_marlin = _matrix(shards, f"{stem}.weight_packed", torch.int32), f"{stem}.meta" in shards
    values, scale = (_read_marlin if is_marlin else _read_plain)(shards, stem, words)
    key = f"{stem}.scale_packed" if is_marlin else f"{stem}.weight_scale"
    if len(scale) != len(values) or group_size_of(scale, values.shape[1]) is None:
        raise shards.fault(key, f"{list(scale.shape)} scales do not fit a {list(values.shape)} weight")
    if not (8 * scale).isfinite().all():
        raise shards.fault(key, "scales must be finite, and so must eight times them")
    return values, scale
