"""Which of a model's layers prune their inputs: reading that choice, and setting it."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import nn

from thinmat._models.survey import Obstacle, survey
from thinmat._models.swap import change_class, swapping
from thinmat._nn.kinds import is_transposed, origin_of
from thinmat._nn.sparse_inputs import SparseInputLinear, importance_of
from thinmat._nn.threshold import arrange

_OBSTACLES = (
    Obstacle.SKIPPED,
    Obstacle.PROTECTED,
    Obstacle.PACKED,
    Obstacle.COMPUTED,
    Obstacle.OFFLOADED,
    Obstacle.UNUSUAL,
    Obstacle.READ_BY_PARENT,
    Obstacle.TRAINING,
    Obstacle.PATCHED,
)


class Setting(NamedTuple):
    """As the attributes of a SparseInputLinear."""

    min_tokens: int | None
    dense_tokens: tuple[int, int]


def obstacles_in(
    model: nn.Module, skip: Iterable[str] = (), include: Iterable[str] = ()
) -> dict[str, str | None]:
    """For each linear layer, why it cannot prune its inputs, if so."""
    chosen = choice_of(model)
    return {
        site.name: site.reason(*_OBSTACLES, *(() if site.name in chosen else (Obstacle.OVERRIDDEN,)))
        for site in survey(model, skip, include)
    }


def choice_of(model: nn.Module) -> dict[str, Setting]:
    return {
        name: Setting(layer.min_tokens, layer.dense_tokens)
        for name, layer in model.named_modules()
        if isinstance(layer, SparseInputLinear)
    }


def set_choice(model: nn.Module, choice: Mapping[str, Setting]) -> None:
    """The other layers become dense again. Each keeps its parameters and its hooks."""
    with swapping(model):
        for name in choice_of(model).keys() - choice.keys():
            stop_pruning_inputs(model.get_submodule(name))
        for name, setting in choice.items():
            if not isinstance(layer := model.get_submodule(name), SparseInputLinear):
                _start_pruning_inputs(layer)
            vars(layer).update(setting._asdict(), _importance=importance_of(layer))


def _start_pruning_inputs(layer: Any) -> None:
    origin, transposed = origin_of(layer), is_transposed(layer)
    if transposed:
        layer.in_features, layer.out_features = layer.weight.shape
    arrange(layer, layer.weight if transposed else None)  # or the kernel would copy it at every call
    change_class(layer, SparseInputLinear)
    vars(layer).update(origin=origin, is_transposed=transposed)


def stop_pruning_inputs(layer: Any) -> None:
    arrange(layer, None)
    change_class(layer, layer.origin[0])
    for name in ("origin", "is_transposed", "_importance", *Setting._fields):
        delattr(layer, name)
