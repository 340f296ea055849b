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
from thinmat._models.reads import read_layers
from thinmat._models.roles import REASONS, linear_roles
from thinmat._nn.kinds import computes_linear, is_linear, is_patched, stale_weight
from thinmat._nn.sparse import SparseLinear
from thinmat._nn.training import TrainingLinear

__all__ = ["NOT_PACKABLE", "NOT_REPLACEABLE", "Obstacle", "Site", "is_linear", "packed_layers", "survey"]


class Obstacle(enum.Enum):
    SKIPPED = enum.auto()
    PROTECTED = enum.auto()  # by its role, or as all zeros, unless the user names it
    WHOLE_MODEL = enum.auto()
    PACKED = enum.auto()
    ALIASED = enum.auto()
    TRAINING = enum.auto()
    COMPUTED = enum.auto()
    TIED = enum.auto()
    OFFLOADED = enum.auto()
    UNUSUAL = enum.auto()
    READ_BY_PARENT = enum.auto()
    PATCHED = enum.auto()
    OVERRIDDEN = enum.auto()
    HOOKED = enum.auto()


# A new layer would not do all that the old one does. Reports give the first that applies.
NOT_REPLACEABLE = (Obstacle.PATCHED, Obstacle.OVERRIDDEN, Obstacle.HOOKED)
NOT_PACKABLE = (
    Obstacle.SKIPPED,
    Obstacle.PROTECTED,
    Obstacle.COMPUTED,
    Obstacle.TIED,
    Obstacle.OFFLOADED,
    Obstacle.UNUSUAL,
    Obstacle.READ_BY_PARENT,
    Obstacle.TRAINING,
    *NOT_REPLACEABLE,
)


class Site(NamedTuple):
    """A linear layer's place. It does not hold the layer, so one that is swapped out is freed at once."""

    names: list[str]
    role: str
    obstacles: dict[Obstacle, str]  # each with the reason that a report gives

    @property
    def name(self) -> str:
        return self.names[0]

    def reason(self, *among: Obstacle) -> str | None:
        return next((self.obstacles[each] for each in among if each in self.obstacles), None)


def packed_layers(model: nn.Module) -> dict[str, SparseLinear]:
    named = model.named_modules(remove_duplicate=False)
    return {name: layer for name, layer in named if isinstance(layer, SparseLinear)}


def survey(model: Any, skip: Iterable[str] = (), include: Iterable[str] = ()) -> list[Site]:
    """Each linear layer, in order; roles.py lists the other matrices.

    `skip` and `include` hold patterns of full names. The latter names layers that would be protected.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected an nn.Module")
    places: dict[nn.Module, list[str]] = defaultdict(list)
    owners: dict[int, list[str]] = defaultdict(list)  # the modules that hold a parameter at each address
    for name, module in model.named_modules(remove_duplicate=False):
        if is_linear(module):
            places[module].append(name)
        for address in filter(None, map(_address_of, module.parameters(recurse=False))):
            owners[address].append(name)
    skipped, included = _matching(places, skip, "skip"), _matching(places, include, "include")
    roles, readers = linear_roles(model), read_layers(model)

    sites = []
    for module, names in places.items():
        role = next((roles[name] for name in names if roles[name] != "linear"), "linear")
        facts: dict[Obstacle, Any] = {
            Obstacle.SKIPPED: module in skipped and "it was skipped",
            Obstacle.WHOLE_MODEL: module is model and "it is the whole model; use ThresholdLinear",
            Obstacle.ALIASED: len(names) > 1 and "it appears under several names",
            Obstacle.OFFLOADED: _is_offloaded(model, names[0]) and "accelerate has offloaded its weight",
        }
        if isinstance(module, SparseLinear):
            facts[Obstacle.PACKED] = "its weight is packed"
        else:
            facts |= _about_dense_layer(module, names, owners)
            if module in readers:
                facts[Obstacle.READ_BY_PARENT] = f"{readers[module]} reads its weight directly"
            if module not in included and not isinstance(module, TrainingLinear):
                is_zero = not facts[Obstacle.UNUSUAL] and _is_zero(own_parameter(module, "weight"))
                facts[Obstacle.PROTECTED] = REASONS.get(role) or (is_zero and "its weight is all zeros")
        sites.append(Site(names, role, {each: reason for each, reason in facts.items() if reason}))
    return sites


def _matching(places: dict[nn.Module, list[str]], patterns: Iterable[str], argument: str) -> set[nn.Module]:
    chosen = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        found = {each for each, names in places.items() if any(fnmatchcase(name, pattern) for name in names)}
        if not found:
            raise ValueError(f"{argument} has {pattern!r}, which matches the full name of no linear layer")
        chosen |= found
    return chosen


def _address_of(tensor: torch.Tensor | None) -> int:
    return tensor.data_ptr() if type(tensor) is nn.Parameter and tensor.layout == torch.strided else 0


def _is_zero(weight: torch.Tensor | None) -> bool:
    """The first row nearly always settles it, which spares reading a weight that is mapped from a file."""
    return weight is not None and weight.numel() > 0 and not weight[0].any() and not weight.any()


def _is_offloaded(model: nn.Module, name: str) -> bool:
    weight = own_parameter(model.get_submodule(name), "weight")
    return (
        weight is not None and weight.is_meta and any(hasattr(each, "_hf_hook") for each in model.modules())
    )


def _about_dense_layer(
    module: nn.Module, names: list[str], owners: dict[int, list[str]]
) -> dict[Obstacle, Any]:
    weight = own_parameter(module, "weight")
    sharers = [name or "the model" for name in owners[_address_of(weight)] if name not in names]
    is_known = type(module).forward is TrainingLinear.forward or computes_linear(module)
    return {
        Obstacle.COMPUTED: stale_weight(module),
        Obstacle.TIED: sharers and f"its weight is tied to {', '.join(sharers)}",
        Obstacle.UNUSUAL: weight is not None and _unusual(weight),
        Obstacle.TRAINING: isinstance(module, TrainingLinear) and "it is in training; use freeze",
        Obstacle.PATCHED: is_patched(module) and "it has a forward method of its own",
        Obstacle.OVERRIDDEN: not is_known and "it has a forward method of its own",
        Obstacle.HOOKED: has_hooks(module) and "it has hooks, which a new layer would lose",
    }


def _unusual(weight: torch.Tensor) -> str | None:
    if type(weight) is not nn.Parameter or weight.layout != torch.strided:
        return "its weight is not an ordinary tensor"
    if weight.dtype not in FLOAT_DTYPES:
        return f"its weight is {weight.dtype}"
    return None if weight.device.type in ("cpu", "cuda") else f"its weight is on {weight.device}"
