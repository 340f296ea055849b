"""Packed layers in a checkpoint, whichever library saves and loads the rest (docs/reference/formats.md)."""

import re
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from thinmat._checkpoint.shards import Shards
from thinmat._models.survey import packed_layers
from thinmat._models.swap import swapping
from thinmat._nn.grouped import GroupedLinear
from thinmat._nn.kinds import dense_weight_of, origin_of
from thinmat._nn.packed import PackedLayer
from thinmat._nn.sparse import SparseLinear
from thinmat._nn.stacks import layer_at, stacks_in
from thinmat._weights.packed import PackedWeight
from thinmat._weights.stored import STORED_KEYS

METHOD = "thinmat"
VERSIONS = (1, 2)  # only a checkpoint with packed experts is written as the second
PARTS_PATTERN = rf"\.weight_({'|'.join(STORED_KEYS)})$"


def description(
    layers: Sequence[str] = (), experts: Sequence[str] = (), version: int = 1, **_: object
) -> dict[str, Any]:
    """A config's quantization_config, checked."""
    if version not in VERSIONS:
        raise ValueError(
            f"config.json: quantization_config has version {version!r}, "
            f"and this release reads up to {VERSIONS[-1]}; upgrade thinmat"
        )
    for key, names in {"layers": layers, "experts": experts}.items():
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            raise ValueError(f"config.json: quantization_config.{key} must be a list of names")
    settings = {"quant_method": METHOD, "version": 1, "layers": list(layers)}
    return settings | {"version": 2, "experts": list(experts)} if experts else settings


def method_of(settings: Any) -> str | None:
    """Of a quantization_config, which is a dict or an object."""
    method = (
        settings.get("quant_method")
        if isinstance(settings, Mapping)
        else getattr(settings, "quant_method", None)
    )
    return getattr(method, "value", method)  # type: ignore[no-any-return]


def dense_key(stem: str, weight: torch.Tensor) -> str:
    """Where the dense weight would be. A stack of experts is a parameter, and no layer."""
    return stem if weight.dim() == 3 else f"{stem}.weight"


def guard(weight: torch.Tensor) -> torch.Tensor:
    """A loader that does not know the format makes up a missing weight, but stops at a misshapen one."""
    return torch.zeros((1, 1, 1) if weight.dim() == 3 else 1, dtype=weight.dtype)


def stack_of(key: str, keys: Container[str]) -> str | None:
    """The packed stack that a tensor belongs to, if any."""
    stem = re.sub(PARTS_PATTERN, "", key)
    return stem if stem in keys and f"{stem}.weight_values" in keys else None


def parts_of(tensors: Mapping[str, torch.Tensor], stem: str) -> dict[str, torch.Tensor]:
    return {part: tensors[key] for part in STORED_KEYS if (key := f"{stem}.weight_{part}") in tensors}


def savable_layers(model: nn.Module) -> dict[str, PackedLayer]:
    """The packed layers. It raises if a checkpoint would not bring one of them back."""
    layers = packed_layers(model)
    for name, parameter in model.named_parameters():
        if isinstance(parameter, PackedWeight) and name.removesuffix(".weight") not in layers:
            raise TypeError(
                f"{name} is packed, but not in a SparseLinear; pack the model with thinmat.sparsify"
            )
    for name, layer in layers.items():
        if isinstance(layer, SparseLinear) and layer.activation:
            raise ValueError(f"{name} has a fused activation, which a checkpoint cannot describe")
        if name.endswith(".base_layer") or (isinstance(layer, GroupedLinear) and ".base_layer." in name):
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


class VacantStack(NamedTuple):
    stem: str
    shape: torch.Size


def vacate_stacks(model: nn.Module, stems: Mapping[str, str], shards: Shards) -> dict[str, VacantStack]:
    """As `vacate`. Each parameter shrinks to the size of its guard."""
    stacks, vacant = stacks_in(model), {}
    for name, stem in stems.items():
        if stem not in shards:
            raise ValueError(f"the checkpoint lacks {stem}")
        if name not in stacks or (weight := dense_weight_of(stacks[name])) is None:
            raise ValueError(f"config.json lists the packed experts {stem}, which this model lacks")
        vacant[name] = VacantStack(stem, weight.shape)
        stacks[name].weight = nn.Parameter(guard(weight).to(weight.device))
    return vacant


def fill(model: nn.Module, shards: Shards, stacks: Mapping[str, VacantStack] | None = None) -> None:
    """Reads and packs one layer at a time."""
    vacancies = {name: each for name, each in model.named_modules() if isinstance(each, Vacancy)}
    with swapping(model) as swap:
        for name, vacancy in vacancies.items():
            weight = _read(vacancy.stem, (vacancy.out_features, vacancy.in_features), vacancy.weight, shards)
            layer = SparseLinear.from_packed(weight, vacancy.bias).eval()
            layer.origin = vacancy.origin
            swap(layer, name)
        for name, stack in (stacks or {}).items():
            swap(GroupedLinear(_read(*stack, layer_at(model, name).weight, shards)).eval(), name)


def _read(stem: str, shape: Sequence[int], like: torch.Tensor, shards: Shards) -> PackedWeight:
    if like.is_meta:
        raise ValueError(f"{stem} is packed, so it cannot be offloaded; give device_map more room")
    name, stored = f"{stem}.weight", parts_of(shards, stem)
    try:
        if "values" in stored:
            stored["values"] = stored["values"].to(like.device)
        weight = PackedWeight.from_stored(stored).to(like.dtype)
    except (TypeError, ValueError) as error:
        named = (part for part in ("version", "mask", "scale", "shape", "group_size") if part in str(error))
        part = next(named, "values")
        raise shards.fault(f"{name}_{part}", error) from None
    if list(weight.shape) != (expected := list(shape)):
        raise shards.fault(f"{name}_shape", f"it is {list(weight.shape)}; expected {expected}")
    assert isinstance(weight, PackedWeight)
    return weight
