"""The one survey of a model's weights. It states facts, and each verb says which of them stop it."""

import enum
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import nn

from thinmat._backend.private import has_hooks
from thinmat._backend.runtime import FLOAT_DTYPES
from thinmat._models.reads import read_layers
from thinmat._models.roles import REASONS, linear_roles
from thinmat._nn.kinds import computes_linear, is_linear, is_patched, stale_weight
from thinmat._nn.packed import PackedLayer
from thinmat._nn.sparse_inputs import SparseInputLinear
from thinmat._nn.stacks import DenseStack, called_for, follows_interface, layer_at, own_weight, stack_names
from thinmat._nn.training import TrainingLinear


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
ONLY_TWO_FOUR = "experts can be sparse only as 2:4"


class Site(NamedTuple):
    """The place of a linear layer, or of a stack of experts; `layer_at` finds either.

    It does not hold the layer, so one that is swapped out is freed at once.
    """

    names: list[str]
    role: str
    obstacles: dict[Obstacle, str]  # each with the reason that a report gives

    @property
    def name(self) -> str:
        return self.names[0]

    def reason(self, *among: Obstacle) -> str | None:
        return next((self.obstacles[each] for each in among if each in self.obstacles), None)


def packed_layers(model: nn.Module) -> dict[str, PackedLayer]:
    named = model.named_modules(remove_duplicate=False)
    return {name: layer for name, layer in named if isinstance(layer, PackedLayer)}


def survey(
    model: Any, skip: Iterable[str] = (), include: Iterable[str] = (), *, experts: bool = False
) -> list[Site]:
    """Each linear layer, and with `experts` each stack of them, in order. roles.py lists the other matrices.

    `skip` and `include` hold patterns of full names. The latter names layers that would be protected.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected an nn.Module")
    places: dict[nn.Module, list[str]] = defaultdict(list)
    owners: dict[int, list[str]] = defaultdict(list)  # the modules that hold a parameter at each address
    stacks: dict[tuple[nn.Module, str], nn.Module] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if is_linear(module):
            places[module].append(name)
        for attribute in stack_names(module) if experts else ():
            stack = stacks.setdefault((module, attribute), layer_at(module, attribute))
            places[stack].append(f"{name}.{attribute}".lstrip("."))
        for address in filter(None, map(_address_of, module.parameters(recurse=False))):
            owners[address].append(name)
    skipped, included = _matching(places, skip, "skip"), _matching(places, include, "include")
    roles, readers = linear_roles(model), read_layers(model)

    sites = []
    for module, names in places.items():
        found = (roles.get(name, "experts") for name in names)
        role = next((each for each in found if each != "linear"), "linear")
        facts: dict[Obstacle, Any] = {
            Obstacle.SKIPPED: module in skipped and "it was skipped",
            Obstacle.WHOLE_MODEL: module is model and "it is the whole model; use ThresholdLinear",
            Obstacle.ALIASED: len(names) > 1 and "it appears under several names",
            Obstacle.OFFLOADED: _is_offloaded(model, module) and "accelerate has offloaded its weight",
        }
        if isinstance(module, PackedLayer):
            facts[Obstacle.PACKED] = "its weight is packed"
        else:
            facts |= _about_dense_layer(module, names, owners)
            if module in readers:
                facts[Obstacle.READ_BY_PARENT] = f"{readers[module]} reads its weight directly"
            if module not in included and not isinstance(module, TrainingLinear):
                is_zero = not facts[Obstacle.UNUSUAL] and _is_zero(own_weight(module))
                by_role = role != "experts" and REASONS.get(role)
                facts[Obstacle.PROTECTED] = by_role or (is_zero and "its weight is all zeros")
        sites.append(Site(names, role, {each: reason for each, reason in facts.items() if reason}))
    return sites


def _matching(places: dict[nn.Module, list[str]], patterns: Iterable[str], argument: str) -> set[nn.Module]:
    chosen = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        found = {each for each, names in places.items() if any(fnmatchcase(name, pattern) for name in names)}
        if not found:
            is_ending = any(fnmatchcase(name, f"*.{pattern}") for names in places.values() for name in names)
            hint = f"; try '*.{pattern}'" if is_ending else ""
            raise ValueError(
                f"{argument} has {pattern!r}, which matches the full name of no linear layer{hint}"
            )
        chosen |= found
    return chosen


def _address_of(tensor: torch.Tensor | None) -> int:
    return tensor.data_ptr() if type(tensor) is nn.Parameter and tensor.layout == torch.strided else 0


def _is_zero(weight: torch.Tensor | None) -> bool:
    """The first row nearly always settles it, which spares reading a weight that is mapped from a file."""
    return weight is not None and weight.numel() > 0 and not weight[0].any() and not weight.any()


def _is_offloaded(model: nn.Module, layer: nn.Module) -> bool:
    weight = own_weight(layer)
    return (
        weight is not None and weight.is_meta and any(hasattr(each, "_hf_hook") for each in model.modules())
    )


def _about_dense_layer(
    module: nn.Module, names: list[str], owners: dict[int, list[str]]
) -> dict[Obstacle, Any]:
    weight, called = own_weight(module), called_for(module)
    if is_stack := isinstance(module, DenseStack):
        names = [name.rpartition(".")[0] for name in names]
        is_known = follows_interface(called)
    else:
        is_known = type(module).forward is TrainingLinear.forward or computes_linear(module)
    sharers = [name or "the model" for name in owners[_address_of(weight)] if name not in names]
    is_adapted = is_stack and any(name.endswith("base_layer") for name in names)
    return {
        Obstacle.READ_BY_PARENT: is_adapted and "an adapter is added to its weight",
        Obstacle.COMPUTED: stale_weight(module),
        Obstacle.TIED: sharers and f"its weight is tied to {', '.join(sharers)}",
        Obstacle.UNUSUAL: weight is not None and _unusual(weight),
        Obstacle.TRAINING: isinstance(module, TrainingLinear) and "it is in training; use freeze",
        Obstacle.PATCHED: is_patched(called) and "it has a forward method of its own",
        Obstacle.OVERRIDDEN: "it prunes its inputs; call densify first"
        if type(module) is SparseInputLinear
        else not is_known and "it has a forward method of its own",
        Obstacle.HOOKED: has_hooks(module) and "it has hooks, which a new layer would lose",
    }


def _unusual(weight: torch.Tensor) -> str | None:
    if type(weight) is not nn.Parameter or weight.layout != torch.strided:
        return "its weight is not an ordinary tensor"
    if weight.dtype not in FLOAT_DTYPES:
        return f"its weight is {weight.dtype}"
    return None if weight.device.type in ("cpu", "cuda") else f"its weight is on {weight.device}"
