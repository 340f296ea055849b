"""Taking a whole model into 2:4 training, and out of it."""

from collections.abc import Iterable

import torch
from torch import nn

from thinmat._backend.runtime import has_hooks
from thinmat._integrations.transformers import teach_saving
from thinmat._models.report import Report
from thinmat._models.sparsify import describe_layer, linear_layers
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
    found = list(linear_layers(model, skip))
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    layers = []
    for names, module, reason in found:
        why_not = reason if reason == "it was skipped" else _obstacle(module, head)
        if why_not is None:
            if not isinstance(module, TrainingLinear):
                module.__class__ = TrainingLinear
            module.sparse, module.decay = sparse, decay  # type: ignore[assignment]
        layers.append(
            describe_layer(names[0], module, "2:4" if sparse == "weight" else "2:4 activations", why_not)
        )
    leave_fused_paths(model)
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
    layers = _training_layers(model)
    frozen = {layer: layer.freeze(dtype) for layer in set(layers.values()) if not _why_not_frozen(layer)}
    for name, layer in layers.items():
        model.set_submodule(name, frozen.get(layer, layer))
    teach_saving(model)
    found = linear_layers(model, ())
    return Report(
        layers=tuple(
            describe_layer(names[0], module, "2:4", _why_not_frozen(module)) for names, module, _ in found
        )
    )


def _why_not_frozen(module: nn.Module) -> str | None:
    if not isinstance(module, TrainingLinear) or module.sparse != "weight":
        return "it was not training a sparse weight"
    if "forward" in vars(module) or type(module).forward is not TrainingLinear.forward:
        return "it has a forward method of its own"
    return "it has hooks, which a new layer would lose" if has_hooks(module) else None


def leave_fused_paths(model: nn.Module) -> None:
    """In evaluation, PyTorch's encoder would read the dense weights directly, and never call their layers."""
    for module in model.modules():
        is_encoder = isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer)
        if is_encoder and any(isinstance(part, TrainingLinear) for part in module.modules()):
            switch = (
                "use_nested_tensor"
                if isinstance(module, nn.TransformerEncoder)
                else "activation_relu_or_gelu"
            )
            setattr(module, switch, False)


def _training_layers(model: nn.Module) -> dict[str, TrainingLinear]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected an nn.Module")
    modules = model.named_modules(remove_duplicate=False)
    layers = {name: module for name, module in modules if isinstance(module, TrainingLinear)}
    if not layers:
        raise ValueError("the model has no TrainingLinear; call train_sparse first")
    return layers


def _obstacle(module: nn.Module, head: nn.Module | None) -> str | None:
    if module is head:
        return "it is the output head"
    if "forward" in vars(module):
        return "it has a forward method of its own"
    if type(module) is not nn.Linear and not isinstance(module, TrainingLinear):
        return f"it is a {type(module).__name__}, not a plain nn.Linear"
    return None
