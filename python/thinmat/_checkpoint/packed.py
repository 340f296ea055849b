"""Packed layers in a checkpoint, whichever library saves and loads the rest (docs/reference/formats.md)."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from thinmat._checkpoint.shards import Shards
from thinmat._models.survey import packed_layers
from thinmat._models.swap import swapping
from thinmat._nn.kinds import dense_weight_of, origin_of
from thinmat._nn.sparse import SparseLinear
from thinmat._weights.packed import PackedWeight
from thinmat._weights.stored import STORED_KEYS

METHOD = "thinmat"
CHECKPOINT_VERSION = 1
PARTS_PATTERN = rf"\.weight_({'|'.join(STORED_KEYS)})$"


def description(layers: Sequence[str], version: int = CHECKPOINT_VERSION) -> dict[str, Any]:
    """A config's quantization_config, checked."""
    if version != CHECKPOINT_VERSION:
        raise ValueError(
            f"config.json: quantization_config has version {version!r}, "
            f"and this release reads {CHECKPOINT_VERSION}; upgrade thinmat"
        )
    if not isinstance(layers, list | tuple) or not all(isinstance(name, str) for name in layers):
        raise ValueError("config.json: quantization_config.layers must be a list of names")
    return {"quant_method": METHOD, "version": version, "layers": list(layers)}


def method_of(settings: Any) -> str | None:
    """Of a quantization_config, which is a dict or an object."""
    method = (
        settings.get("quant_method")
        if isinstance(settings, Mapping)
        else getattr(settings, "quant_method", None)
    )
    return getattr(method, "value", method)  # type: ignore[no-any-return]


def guard(dtype: torch.dtype) -> torch.Tensor:
    """A loader that does not know the format makes up a missing weight, but stops at a misshapen one."""
    return torch.zeros(1, dtype=dtype)


def parts_of(tensors: Mapping[str, torch.Tensor], stem: str) -> dict[str, torch.Tensor]:
    return {part: tensors[key] for part in STORED_KEYS if (key := f"{stem}.weight_{part}") in tensors}


def savable_layers(model: nn.Module) -> dict[str, SparseLinear]:
    """The packed layers. It raises if a checkpoint would not bring one of them back."""
    layers = packed_layers(model)
    for name, parameter in model.named_parameters():
        if isinstance(parameter, PackedWeight) and name.removesuffix(".weight") not in layers:
            raise TypeError(
                f"{name} is packed, but not in a SparseLinear; pack the model with thinmat.sparsify"
            )
    for name, layer in layers.items():
        if layer.activation:
            raise ValueError(f"{name} has a fused activation, which a checkpoint cannot describe")
        if name.endswith(".base_layer"):
            raise ValueError(f"{name} is under an adapter; save the adapter by itself, or merge it first")
    return layers


class Vacancy(nn.Module):
    """Stands in for a packed layer while the rest loads. Its tiny weight lands where the real one must."""

    def __init__(self, layer: nn.Module, weight: torch.Tensor, stem: str) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape  # which models read as they initialise
        self.stem, self.origin = stem, origin_of(layer)
        self.weight = nn.Parameter(weight.new_empty(1))
        self.bias: nn.Parameter | None = getattr(layer, "bias", None)


def vacate(model: nn.Module, stems: Mapping[str, str], shards: Shards) -> None:
    """`stems` has each packed layer's name in the model, and the name that its tensors have in the files."""
    for name, stem in stems.items():
        if f"{stem}.weight" not in shards:
            raise ValueError(f"the checkpoint lacks {stem}.weight")
        try:
            layer = model.get_submodule(name)
        except AttributeError:
            layer = model
        if (weight := dense_weight_of(layer)) is not None:
            model.set_submodule(name, Vacancy(layer, weight, stem))
        elif not isinstance(layer, Vacancy):  # as a block that is used twice has already
            raise ValueError(f"config.json lists the packed layer {stem}, which this model lacks")


def fill(model: nn.Module, shards: Shards) -> None:
    """Reads and packs one layer at a time."""
    vacancies = {name: each for name, each in model.named_modules() if isinstance(each, Vacancy)}
    with swapping(model) as swap:
        for name, vacancy in vacancies.items():
            if vacancy.weight.is_meta:
                raise ValueError(f"{name} is packed, so it cannot be offloaded; give device_map more room")
            layer = SparseLinear.from_packed(_read(vacancy, shards), vacancy.bias).eval()
            layer.origin = vacancy.origin
            swap(layer, name)


def _read(vacancy: Vacancy, shards: Shards) -> PackedWeight:
    name, like, stored = f"{vacancy.stem}.weight", vacancy.weight, parts_of(shards, vacancy.stem)
    try:
        if "values" in stored:
            stored["values"] = stored["values"].to(like.device)
        weight = PackedWeight.from_stored(stored).to(like.dtype)
    except (TypeError, ValueError) as error:
        named = (part for part in ("version", "mask", "scale", "shape", "group_size") if part in str(error))
        part = next(named, "values")
        raise shards.fault(f"{name}_{part}", error) from None
    if list(weight.shape) != (expected := [vacancy.out_features, vacancy.in_features]):
        raise shards.fault(f"{name}_shape", f"it is {list(weight.shape)}; expected {expected}")
    assert isinstance(weight, PackedWeight)
    return weight
