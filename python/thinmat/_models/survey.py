"""The one survey of a model's weights. It states facts, and each verb says which of them stop it."""

import enum
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import nn

from thinmat._backend.private import has_hooks, own_parameter
from thinmat._backend.runtime import FLOAT_DTYPES
from thinmat._nn.sparse import SparseLinear, dense_weight_of
from thinmat._nn.training import TrainingLinear

Obstacle = enum.Enum(
    "Obstacle",
    "SKIPPED HEAD WHOLE_MODEL PACKED ALIASED SUBCLASS TRAINING COMPUTED TIED UNUSUAL READ_BY_PARENT PATCHED OVERRIDDEN HOOKED",  # noqa: E501
)

# A new layer would not do all that the old one does. Reports give the first that applies.
NOT_REPLACEABLE = (Obstacle.PATCHED, Obstacle.OVERRIDDEN, Obstacle.HOOKED)
NOT_PACKABLE = (
    Obstacle.SKIPPED,
    Obstacle.COMPUTED,
    Obstacle.TIED,
    Obstacle.UNUSUAL,
    Obstacle.READ_BY_PARENT,
    Obstacle.TRAINING,
    *NOT_REPLACEABLE,
)


class Site(NamedTuple):
    """A linear layer's place. It does not hold the layer, so one that is swapped out is freed at once."""

    names: list[str]
    obstacles: dict[Obstacle, str]  # each with the reason that a report gives

    @property
    def name(self) -> str:
        return self.names[0]

    def reason(self, *among: Obstacle) -> str | None:
        return next((self.obstacles[each] for each in among if each in self.obstacles), None)


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, SparseLinear) or dense_weight_of(module) is not None


def packed_layers(model: nn.Module) -> dict[str, SparseLinear]:
    named = model.named_modules(remove_duplicate=False)
    return {name: layer for name, layer in named if isinstance(layer, SparseLinear)}


def stacked_experts(model: nn.Module) -> dict[str, nn.Parameter]:
    """Mixture-of-experts layers keep their matrices in one parameter."""
    return {
        name: weight
        for name, weight in model.named_parameters()
        if "expert" in name and not isinstance(weight, nn.UninitializedParameter) and weight.dim() == 3
    }


def survey(model: Any, skip: Iterable[str] = ()) -> list[Site]:
    """Each linear layer, in order. `skip` holds patterns of full names."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected an nn.Module")
    places: dict[nn.Module, list[str]] = defaultdict(list)
    owners: dict[int, list[str]] = defaultdict(list)  # the modules that hold a parameter at each address
    for name, module in model.named_modules(remove_duplicate=False):
        if is_linear(module):
            places[module].append(name)
        for address in filter(None, map(_address_of, module.parameters(recurse=False))):
            owners[address].append(name)
    skipped = set()
    for pattern in [skip] if isinstance(skip, str) else skip:
        if not (
            found := {
                each for each, names in places.items() if any(fnmatchcase(name, pattern) for name in names)
            }
        ):
            raise ValueError(f"skip has {pattern!r}, which matches the full name of no linear layer")
        skipped |= found
    head = getattr(model, "get_output_embeddings", lambda: None)()

    sites = []
    for module, names in places.items():
        facts: dict[Obstacle, Any] = {
            Obstacle.SKIPPED: module in skipped and "it was skipped",
            Obstacle.HEAD: module is head and "it is the output head",
            Obstacle.WHOLE_MODEL: module is model and "it is the whole model; use ThresholdLinear",
            Obstacle.ALIASED: len(names) > 1 and "it appears under several names",
            Obstacle.SUBCLASS: type(module) is not nn.Linear
            and not isinstance(module, TrainingLinear)
            and f"it is a {type(module).__name__}, not a plain nn.Linear",
        }
        if isinstance(module, SparseLinear):
            facts[Obstacle.PACKED] = "its weight is packed"
        else:
            facts |= _about_dense_layer(model, names, owners)
        sites.append(Site(names, {each: reason for each, reason in facts.items() if reason}))
    return sites


def _address_of(tensor: torch.Tensor | None) -> int:
    return tensor.data_ptr() if type(tensor) is nn.Parameter and tensor.layout == torch.strided else 0


def _about_dense_layer(
    model: nn.Module, names: list[str], owners: dict[int, list[str]]
) -> dict[Obstacle, Any]:
    module, parent = model.get_submodule(names[0]), model.get_submodule(names[0].rpartition(".")[0])
    weight, forward = own_parameter(module, "weight"), type(module).forward
    sharers = [name or "the model" for name in owners[_address_of(weight)] if name not in names]
    is_known = forward in (nn.Linear.forward, TrainingLinear.forward) or (
        forward.__qualname__ == "Conv1D.forward" and forward.__module__.startswith("transformers.")
    )
    return {
        Obstacle.COMPUTED: weight is None
        and "its weight is computed; first remove its parametrization or pruning mask",
        Obstacle.TIED: sharers and f"its weight is tied to {', '.join(sharers)}",
        Obstacle.UNUSUAL: weight is not None and _unusual(weight),
        Obstacle.READ_BY_PARENT: isinstance(parent, nn.MultiheadAttention)
        and "nn.MultiheadAttention reads its weight directly",
        Obstacle.TRAINING: isinstance(module, TrainingLinear) and "it is in training; use freeze",
        Obstacle.PATCHED: "forward" in vars(module) and "it has a forward method of its own",
        Obstacle.OVERRIDDEN: not is_known and "it has a forward method of its own",
        Obstacle.HOOKED: has_hooks(module) and "it has hooks, which a new layer would lose",
    }


def _unusual(weight: torch.Tensor) -> str | None:
    if type(weight) is not nn.Parameter or weight.layout != torch.strided:
        return "its weight is not an ordinary tensor"
    if weight.dtype not in FLOAT_DTYPES:
        return f"its weight is {weight.dtype}"
    return None if weight.device.type in ("cpu", "cuda") else f"its weight is on {weight.device}"
