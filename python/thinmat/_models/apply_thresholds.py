"""Swapping thresholded modules into a model."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from thinmat._backend.private import has_hooks
from thinmat._models.survey import NOT_PACKABLE, Obstacle, survey
from thinmat._models.swap import swapping
from thinmat._models.thresholds import Thresholds, from_stored, to_stored
from thinmat._nn.kinds import is_linear, is_patched
from thinmat._nn.threshold import PROJECTIONS, ThresholdLinear, ThresholdMLP, activation_of, is_gated_mlp

CONFIG_KEY = "thinmat_thresholds"


def candidates(
    model: Any, method: str, skip: Iterable[str] = (), include: Iterable[str] = ()
) -> dict[str, tuple[nn.Module, str | None]]:
    """By name, each dense module of the kind that the method thresholds, and why it cannot be, if so."""
    obstacles = Obstacle.WHOLE_MODEL, Obstacle.PACKED, Obstacle.ALIASED, *NOT_PACKABLE
    layers = {
        site.name: (model.get_submodule(site.name), site.reason(*obstacles))
        for site in survey(model, skip, include)
    }
    if method == "teal":
        return layers
    return {
        name: (module, _mlp_obstacle(name, module, layers))
        for name, module in model.named_modules()
        if name and is_gated_mlp(module) and not isinstance(module, ThresholdMLP)
    }


def _mlp_obstacle(name: str, mlp: nn.Module, layers: dict[str, tuple[nn.Module, str | None]]) -> str | None:
    for projection in PROJECTIONS:
        if reason := layers.get(f"{name}.{projection}", (None, "it appears under several names"))[1]:
            return f"{projection}: {reason}"
    if has_hooks(mlp) or is_patched(mlp):
        return "it has hooks, which a new module would lose"
    return None if activation_of(mlp) else "it is not a plain gated MLP with an activation that thinmat has"


def apply_thresholds(model: nn.Module, thresholds: Thresholds | None = None) -> None:
    """Swaps in a ThresholdLinear or ThresholdMLP for each module that has a threshold, or changes nothing.

    On a Hugging Face model it also notes the thresholds in `model.config`, which `save_pretrained` stores
    and `from_pretrained` applies. With no thresholds, it uses those of the config. Calling it again sets new
    values for the same modules.
    """
    config = getattr(model, "config", None)
    if thresholds is None:
        if getattr(config, CONFIG_KEY, None) is None:
            raise ValueError("the model was not saved with thresholds; pass those from calibrate_thresholds")
        thresholds = from_stored(getattr(config, CONFIG_KEY))
    if not isinstance(thresholds, Thresholds):
        raise TypeError(f"thresholds is a {type(thresholds).__name__}; expected thinmat.Thresholds")
    kind = ThresholdLinear if thresholds.method == "teal" else ThresholdMLP
    named = ["*"] if any(map(is_linear, model.modules())) else []  # a threshold names its layer
    dense = candidates(model, thresholds.method, include=named)
    swapped = {
        name: each for name, each in model.named_modules() if isinstance(each, ThresholdLinear | ThresholdMLP)
    }
    for name, module in swapped.items():
        if not isinstance(module, kind) or name not in thresholds.values:
            raise ValueError(f"{name} has a threshold already, and the new ones do not replace it")
    for name in thresholds.values:
        reason = dense[name][1] if name in dense else "the model has no such module of that kind"
        if reason and name not in swapped:
            raise ValueError(f"cannot threshold {name} by {thresholds.method}: {reason}")

    with swapping(model) as swap:
        for name, value in thresholds.values.items():
            if name in swapped:
                swapped[name].threshold = float(value)
            else:
                swap(kind(dense[name][0], value), name)
    if hasattr(config, "save_pretrained"):
        setattr(config, CONFIG_KEY, to_stored(thresholds))
