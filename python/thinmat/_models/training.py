"""Taking a whole model into 2:4 training, and out of it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from thinmat._models.report import Report, describe_layer
from thinmat._models.survey import NOT_REPLACEABLE, Obstacle, survey
from thinmat._models.swap import swapping
from thinmat._nn.training import TrainingLinear, check_settings


def train_sparse(
    model: nn.Module, *, sparse: str = "weight", decay: float = 0.0, skip: Iterable[str] = ()
) -> Report:
    """Turns each nn.Linear into a TrainingLinear in place, with its parameters and hooks.

    The output head is left alone, as are layers whose full name matches one of the `skip` patterns.
    """
    if sparse is None:
        raise ValueError("sparse is None; call train_dense for that")
    check_settings(sparse, decay)
    sites, layers = survey(model, skip), []
    with swapping(model):  # each layer changes its class, and so keeps its parameters and hooks
        for site in sites:
            module: Any = model.get_submodule(site.name)
            why_not = site.reason(
                Obstacle.SKIPPED,
                Obstacle.HEAD,
                Obstacle.PATCHED,
                Obstacle.OVERRIDDEN,
                Obstacle.READ_BY_PARENT,
                Obstacle.PACKED,
            )
            if why_not is None:
                if not isinstance(module, TrainingLinear):
                    module.__class__ = TrainingLinear
                module.sparse, module.decay = sparse, decay
            layers.append(
                describe_layer(site.name, module, "2:4" if sparse == "weight" else "2:4 activations", why_not)
            )
    return Report(layers=tuple(layers))


def train_dense(model: nn.Module) -> None:
    """Makes every TrainingLinear dense, as for the last steps. `train_sparse` switches them back."""
    for module in _training_layers(model).values():
        module.sparse = None


def freeze(model: nn.Module, dtype: torch.dtype | None = None) -> Report:
    """Swaps in a SparseLinear for each TrainingLinear whose weight is sparse. An error changes nothing.

    If the model was trained under autocast, give autocast's type. Only the frozen layers are converted to it.
    """
    if isinstance(model, TrainingLinear):
        raise TypeError("a single layer cannot be swapped in place; use its freeze method")
    layers = {name: layer for name, layer in _training_layers(model).items() if layer.sparse == "weight"}
    sites = survey(model)
    reasons = {
        site.name: site.reason(*NOT_REPLACEABLE)
        if site.name in layers
        else "it was not training a sparse weight"
        for site in sites
    }
    frozen = [(layers[site.name].freeze(dtype), *site.names) for site in sites if not reasons[site.name]]
    with swapping(model) as swap:
        for each in frozen:
            swap(*each)
    return Report(
        layers=tuple(
            describe_layer(name, model.get_submodule(name), "2:4", why) for name, why in reasons.items()
        )
    )


def _training_layers(model: nn.Module) -> dict[str, TrainingLinear]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected an nn.Module")
    modules = model.named_modules(remove_duplicate=False)
    layers = {name: module for name, module in modules if isinstance(module, TrainingLinear)}
    if not layers:
        raise ValueError("the model has no TrainingLinear; call train_sparse first")
    return layers
