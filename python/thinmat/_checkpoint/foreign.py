"""Reading the sparse and quantised checkpoints of compressed-tensors."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from thinmat._checkpoint import foreign_int4
from thinmat._checkpoint.packed import METHOD
from thinmat._checkpoint.shards import Shards
from thinmat._models.foreign import quantized_layers
from thinmat._weights.formats import EIGHT_BIT, WHOLE_ROW
from thinmat._weights.quantize import group_size_of, times_scales

CONFIG_KEYS = ("quantization_config", "compression_config")
METHODS = ("compressed-tensors", "compressed_tensors", "sparseml")
FORMATS = (
    "dense",
    "sparse-bitmask",
    "sparse-24-bitmask",
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    *foreign_int4.FORMATS,
)
SPARSE_PARTS = ("compressed", "bitmask", "shape", "row_offsets")
# Activations stay in 16 bits, so their scales are not needed.
UNUSED = ("input_scale", "input_zero_point", "output_scale", "output_zero_point", "k_scale", "v_scale")

# A weight's values and scales: one for each row if it is 8-bit, and a matrix of them if it is int4.
Rounded = tuple[torch.Tensor, torch.Tensor]


def check_settings(settings: Mapping[str, Any]) -> None:
    for each in (settings, settings.get("sparsity_config") or {}):
        if (found := each.get("format") or "dense") not in FORMATS:
            raise ValueError(
                f"config.json has the format {found}, and thinmat reads only {', '.join(FORMATS)}"
            )
    if settings.get("transform_config"):
        raise ValueError("config.json has a transform_config, whose rotations thinmat cannot apply")
    for group in (settings.get("config_groups") or {}).values():
        if not isinstance(group, dict) or not (weights := group.get("weights")):
            continue
        if (stored_as := group.get("format") or settings.get("format")) in foreign_int4.FORMATS:
            foreign_int4.check_scheme(weights)
        elif (bits := weights.get("num_bits", 8)) != 8:
            raise ValueError(
                f"config.json has {bits}-bit weights in the format {stored_as}, "
                "in which thinmat reads only 8-bit ones"
            )


def check_none_left(model: nn.Module, method: str | None) -> None:
    """A config names one method, so a model with packed layers is saved only if no other has any left."""
    left = quantized_layers(model)
    if left or method not in (None, METHOD, *METHODS):
        raise ValueError(
            f"{left[0] if left else 'this model'} is still quantised by {method}, and a checkpoint cannot "
            "hold that beside packed layers; use `thinmat convert` on its folder"
        )


def _expand(shards: Shards, stem: str, is_two_four: bool) -> torch.Tensor:
    """Both bitmask formats hold the kept values in row-major order, and a bit for each column."""
    values, mask, shape = (shards[f"{stem}.{part}"] for part in SPARSE_PARTS[:3])
    if not shape.numel() or shape.is_floating_point() or shape.min() < 0:
        raise shards.fault(f"{stem}.shape", "expected a tensor's sizes")
    sizes = shape.flatten().tolist()
    rows, columns = math.prod(sizes[:-1]), sizes[-1]
    if (
        mask.dtype != torch.uint8
        or mask.shape[-1:] != (-(-columns // 8),)
        or math.prod(mask.shape[:-1]) != rows
    ):
        raise shards.fault(f"{stem}.bitmask", f"it does not fit a {sizes} tensor")
    mask = mask.reshape(rows, mask.shape[-1])
    is_kept = (mask[..., None] >> torch.arange(8, dtype=torch.uint8) & 1).flatten(1)[:, :columns].bool()
    if is_two_four and columns % 4 == 0:
        counts = is_kept.unflatten(1, (-1, 4)).sum(2, dtype=torch.uint8)
        if len(bad := (counts != 2).nonzero()):
            row, group = bad[0].tolist()
            where = f"row {row}, columns {4 * group}-{4 * group + 3}"
            raise shards.fault(f"{stem}.bitmask", f"{where} hold {counts[row, group]} mask bits")
    if (count := int(is_kept.count_nonzero())) != values.numel():
        raise shards.fault(f"{stem}.compressed", f"it has {values.numel()} values for {count} mask bits")
    bits = values.view(torch.uint8) if values.element_size() == 1 else values
    return bits.new_zeros(rows, columns).masked_scatter_(is_kept, bits).view(values.dtype).view(sizes)


def _scale_of(shards: Shards, name: str, rows: int) -> torch.Tensor:
    scale = shards[f"{name}_scale"].float()
    if scale.shape not in ((), (1,), (1, 1), (rows,), (rows, 1)):
        raise shards.fault(
            f"{name}_scale", f"it is {list(scale.shape)}; expected one scale, or one for each row"
        )
    if not (scale.isfinite() & (scale > 0)).all():
        raise shards.fault(f"{name}_scale", "scales must be positive and finite")
    if f"{name}_zero_point" in shards and shards[f"{name}_zero_point"].float().any():
        raise shards.fault(f"{name}_zero_point", foreign_int4.HAS_ZERO_POINTS)
    return scale.flatten().expand(rows).contiguous()


def read_dense(shards: Shards, dtype: torch.dtype) -> tuple[dict[str, torch.Tensor], dict[str, Rounded]]:
    """A dense state dict, and its quantised weights' own values and scales.

    8-bit weights become `dtype`, and int4 ones the type of their scales.
    """
    state: dict[str, torch.Tensor] = {}
    roundings: dict[str, Rounded] = {}
    for key in shards.file_of:
        stem, _, part = key.rpartition(".")
        if part == "weight_packed":
            values, scale = roundings[f"{stem}.weight"] = foreign_int4.read(shards, stem)
            size = group_size_of(scale, values.shape[1]) or WHOLE_ROW
            state[f"{stem}.weight"] = times_scales(values, scale, size).contiguous()
            continue
        if part in foreign_int4.COMPANIONS and f"{stem}.weight_packed" in shards:
            continue
        if part == "compressed":
            # Older files name the tensor, and newer ones the layer.
            name = stem if stem.endswith((".weight", ".bias")) else f"{stem}.weight"
            tensor = _expand(shards, stem, f"{stem}.row_offsets" not in shards)
        elif part in SPARSE_PARTS or part in UNUSED or part in ("weight_scale", "weight_zero_point"):
            continue
        else:
            name, tensor = key, shards[key]
        if name.endswith(".weight") and tensor.dtype in EIGHT_BIT:
            scale = _scale_of(shards, name, len(tensor))
            roundings[name] = tensor, scale
            tensor = (tensor.float() * scale[:, None]).to(dtype)
        state[name] = tensor
    return state, roundings
