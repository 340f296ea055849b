"""Taking a whole model into sparse training, and out of it."""

import uuid
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from thinmat._models.densify import end_training, is_packed, unpack_layer, why_packed_for_good
from thinmat._models.report import Report, describe_layer, report_on
from thinmat._models.survey import NOT_REPLACEABLE, Obstacle, survey
from thinmat._models.swap import change_class, swapping
from thinmat._nn import steps
from thinmat._nn.kinds import is_transposed, origin_of
from thinmat._nn.masks import is_pruned
from thinmat._nn.stacks import DenseStack, stacks_in
from thinmat._nn.training import TrainingLinear, check_settings

MASKS = ("fixed", "moving")
_SKIPPED = "_thinmat_skipped"  # marks a layer, so that a later call skips it too
_NOT_TRAINABLE = (
    Obstacle.PROTECTED,
    Obstacle.COMPUTED,
    Obstacle.TIED,
    Obstacle.OFFLOADED,
    Obstacle.READ_BY_PARENT,
    Obstacle.PATCHED,
    Obstacle.OVERRIDDEN,
)


def train_sparse(
    model: nn.Module,
    *,
    sparse: str | None = None,
    mask: str | None = None,
    decay: float | None = None,
    skip: Iterable[str] | None = None,
    include: Iterable[str] = (),
) -> Report:
    """Turns linear layers into TrainingLinear, in place and with their hooks.

    A model that is pruned already, packed or not, gets mask="fixed": each pruned layer keeps its zeros, and
    the others stay dense. Any other gets mask="moving", which is chosen afresh at every call. Packed layers
    get new weights, so make the optimiser afterwards; all other parameters stay the same objects. Pruned
    stacks of experts are frozen, so that they keep their zeros.

    `sparse` is "weight" or "activations", and `decay` is as for TrainingLinear. `skip` and `include` are as
    for `sparsify`. What is left out stays as an earlier call set it, and is at first "weight", 0 and none.
    """
    if mask not in (*MASKS, None):
        raise ValueError(f"mask is {mask!r}; expected one of {list(MASKS)}")
    check_settings(sparse, decay or 0.0)
    sites = survey(model, skip or (), include)
    layers: dict[str, Any] = {site.name: model.get_submodule(site.name) for site in sites}
    skipped = {
        site.name
        for site in sites
        if (_SKIPPED in vars(layers[site.name]) if skip is None else Obstacle.SKIPPED in site.obstacles)
    }
    reasons = {
        site.name: "it was skipped"
        if site.name in skipped
        else site.reason(*_NOT_TRAINABLE) or why_packed_for_good(layers[site.name])
        for site in sites
    }
    pruned = {name for name, layer in layers.items() if not reasons[name] and _has_mask(layer, mask)}
    stacks = {name: stack for name, stack in stacks_in(model).items() if _has_mask(stack, mask)}
    pruned |= stacks.keys()
    if mask == "fixed" and not pruned:
        raise ValueError("mask is 'fixed', but no layer is pruned; call prune_model first")
    for name, layer in layers.items():
        is_new = not isinstance(layer, TrainingLinear) or mask == "fixed"
        if pruned and is_new and not reasons[name] and name not in pruned and sparse != "activations":
            reasons[name] = "it is not pruned, and the model's masks are fixed"

    family = uuid.uuid4().hex
    with swapping(model):
        for name, layer in layers.items():
            vars(layer).pop(_SKIPPED, None)
            if name in skipped and not getattr(layer, "sparse", None):
                vars(layer)[_SKIPPED] = True
            if not reasons[name]:
                _start(layer, family, name in pruned)
                layer.sparse = sparse or layer.sparse or layer._paused or "weight"
                layer.decay = (layer.decay if decay is None else decay) * (layer.sparse == "weight")
            elif isinstance(layer, TrainingLinear) and layer.sparse:  # as an earlier call left it
                reasons[name] = None
    for name, stack in stacks.items():
        if isinstance(stack, DenseStack):
            stack.weight.requires_grad_(False)
            layers[name], reasons[name] = stack, "it is frozen, so that its experts keep their zeros"
    return report_on(
        model, (describe_layer(name, layer, _pattern(layer), reasons[name]) for name, layer in layers.items())
    )


def _has_mask(layer: Any, mask: str | None) -> bool:
    if isinstance(layer, TrainingLinear) and mask is None:
        return layer._has_fixed_mask
    return mask != "moving" and (
        is_packed(layer) or getattr(layer, "_has_fixed_mask", False) or is_pruned(layer.weight)
    )


def _start(layer: Any, family: str, is_fixed: bool) -> None:
    pattern = rounding = None
    if is_packed(layer):
        pattern, scale = layer.weight.pattern, layer.weight.stored().get("scale")
        if scale is not None:
            rounding = layer.weight.value_dtype, scale, layer.weight.quantizes_x, layer.weight.group_size
        unpack_layer(layer, requires_grad=True)
    if not isinstance(layer, TrainingLinear):
        origin, transposed = origin_of(layer), is_transposed(layer)
        if transposed:
            layer.in_features, layer.out_features = layer.weight.shape
        change_class(layer, TrainingLinear)
        vars(layer).update(origin=origin, is_transposed=transposed, sparse=None, decay=0.0)
        vars(layer).update(_family=family, _rounding=rounding)
    if not is_fixed:
        layer._free_mask()
    elif not layer._has_fixed_mask:
        layer._fix_mask(pattern)
    elif layer.sparse is None:  # its zeros were free meanwhile
        layer._apply_mask(layer.weight)
    steps.watch(layer)


def _pattern(layer: nn.Module) -> str:
    if not isinstance(layer, TrainingLinear) or layer._moves_its_mask:
        return "2:4"
    return "2:4 activations" if layer.sparse == "activations" else layer._pattern or "unstructured"


def train_dense(model: nn.Module) -> None:
    """Makes every TrainingLinear dense, as for the last steps. `train_sparse` switches them back."""
    for layer in _training_layers(model).values():
        layer._paused, layer.sparse = layer.sparse or layer._paused, None


def freeze(model: nn.Module, dtype: torch.dtype | None = None) -> Report:
    """Swaps in a SparseLinear for each TrainingLinear whose weight is sparse. An error changes nothing.

    Each keeps the mask that it trained with, and its 8-bit or int4 format if it had one. Only these layers
    are converted to `dtype`, and they still take and give the type of the rest.
    """
    if isinstance(model, TrainingLinear):
        raise TypeError("a single layer cannot be swapped in place; use its freeze method")
    layers = {name: layer for name, layer in _training_layers(model).items() if layer.sparse == "weight"}
    unpackable = {name for name, layer in layers.items() if layer._has_fixed_mask and not layer._pattern}
    sites = survey(model)
    reasons = {
        site.name: site.reason(Obstacle.READ_BY_PARENT, *NOT_REPLACEABLE)
        if site.name in layers
        else "it was not training a sparse weight"
        for site in sites
    }
    reasons |= dict.fromkeys(
        unpackable & set(reasons), "it keeps its zeros, but no kernel takes their pattern"
    )
    frozen = [(layers[site.name].freeze(dtype), *site.names) for site in sites if not reasons[site.name]]
    with swapping(model) as swap:
        for each in frozen:
            swap(*each)
        for name in unpackable & set(reasons):
            end_training(layers[name])
    return report_on(
        model, (describe_layer(name, model.get_submodule(name), "2:4", why) for name, why in reasons.items())
    )


def _training_layers(model: nn.Module) -> dict[str, TrainingLinear]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected an nn.Module")
    modules = model.named_modules(remove_duplicate=False)
    layers = {name: module for name, module in modules if isinstance(module, TrainingLinear)}
    if not layers:
        raise ValueError("the model has no TrainingLinear; call train_sparse first")
    return layers
