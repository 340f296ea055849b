"""Turning thinmat's layers back into the ones that they replaced."""

from typing import Any

import torch
from torch import nn

from thinmat._models.sparse_inputs import set_choice
from thinmat._models.survey import survey
from thinmat._models.swap import change_class, swapping
from thinmat._nn import steps
from thinmat._nn.fixed_mask import MaskedLinear
from thinmat._nn.grouped import GroupedLinear
from thinmat._nn.kinds import dense_attributes, is_conv1d, origin_of
from thinmat._nn.masks import placed_like, whole
from thinmat._nn.sparse import SparseLinear
from thinmat._nn.stacks import layer_at, put_at
from thinmat._nn.training import TrainingLinear
from thinmat._weights.packed import PackedWeight


def densify(model: nn.Module) -> None:
    """Turns each packed layer and each TrainingLinear back into the kind of layer that it was, in place.

    The weights hold their zeros, so the model gives the same answers, and then saves as an ordinary one. They
    take gradients again, unless the model has adapters. Layers that `sparsify_inputs` chose keep their
    inputs whole again. An error changes nothing.
    """
    sites = survey(model, experts=True)
    layers = {site.name: layer_at(model, site.name) for site in sites}
    for name, layer in layers.items():
        if reason := why_packed_for_good(layer):
            raise ValueError(f"cannot densify {name or 'this layer'}: {reason}")
    has_adapters = any(site.role == "adapter" for site in sites)
    set_choice(model, {})
    with swapping(model):
        for name in list(layers):
            if isinstance(layer := layers.pop(name), TrainingLinear):
                end_training(layer)
            elif isinstance(layer, GroupedLinear):
                unpack_stack(model, name, requires_grad=not has_adapters)
            elif is_packed(layer):
                unpack_layer(layer, requires_grad=not has_adapters)


def is_packed(layer: nn.Module) -> bool:
    """torchao's interface packs the weight within an nn.Linear."""
    return isinstance(layer.weight, PackedWeight)


def why_packed_for_good(layer: Any) -> str | None:
    if not is_packed(layer):
        return None
    if isinstance(layer, SparseLinear) and type(layer) is not SparseLinear:
        return f"it is a {type(layer).__name__}, not a plain SparseLinear"
    if isinstance(layer, SparseLinear) and layer.activation:
        return "it has a fused activation, which a plain layer would lose"
    return "its weight is offloaded, or on the meta device" if layer.weight.is_meta else None


def unpack_layer(layer: Any, requires_grad: bool) -> None:
    weight, origin = layer.weight.unpack(), origin_of(layer)
    if isinstance(layer, SparseLinear):
        if layer.outer_dtype:
            weight = weight.to(layer.outer_dtype)
            if layer.bias is not None:
                layer.bias.data = layer.bias.data.to(layer.outer_dtype)
        layer._parameters = dict(layer._parameters)
        for name in ("_shortcut", "activation", "origin", "outer_dtype"):
            vars(layer).pop(name, None)
        vars(layer).update(dense_attributes(origin, weight.shape))
        change_class(layer, origin[0])
    layer.weight = nn.Parameter(weight.t().contiguous() if is_conv1d(origin[0]) else weight, requires_grad)


def unpack_stack(model: nn.Module, name: str, requires_grad: bool) -> None:
    weight = layer_at(model, name).weight.unpack()
    is_transposed = model.get_submodule(name.rpartition(".")[0]).is_transposed
    put_at(model, name, nn.Parameter(weight.mT.contiguous() if is_transposed else weight, requires_grad))


def end_training(layer: TrainingLinear) -> None:
    """Its parameters stay the same objects."""
    if layer._moves_its_mask or layer._keeps_its_mask:
        with torch.inference_mode(layer.weight.is_inference()):
            layer.weight.detach().copy_(placed_like(layer._pruned(whole(layer.weight)), layer.weight))
    layer._free_mask()
    steps.forget(layer)
    kind = layer.origin[0]
    for name in ("sparse", "decay", *vars(TrainingLinear), *vars(MaskedLinear)):
        if name != "forward":
            vars(layer).pop(name, None)
    change_class(layer, kind)
