"""The experts of transformers' models. One module holds a layer's experts, as two stacks of matrices."""

from typing import Any

import torch
from torch import Tensor, nn

from thinmat._backend.private import own_parameter

# What transformers' `use_experts_implementation` records about the modules that follow its interface.
_VARIANTS = "has_gate", "has_bias", "is_transposed"


def stack_names(module: nn.Module) -> tuple[str, ...]:
    """Its two stacks in the order that they run, or none if it is another kind of module."""
    if not all(name in vars(module) for name in _VARIANTS):
        return ()
    names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    return names if all(hasattr(module, name) for name in names) else ()


def follows_interface(experts: nn.Module) -> bool:
    """Whether its `forward` still asks its config for an implementation, as a subclass's may not."""
    return "_experts_implementation" in type(experts).forward.__code__.co_names


class DenseStack(nn.Module):
    """Shows a stack, which is only a parameter of `experts`, as a layer. It is no part of the model."""

    experts: Any
    attribute: str

    def __init__(self, experts: nn.Module, attribute: str) -> None:
        super().__init__()
        vars(self).update(experts=experts, attribute=attribute, is_transposed=experts.is_transposed)

    @property
    def weight(self) -> Any:
        return getattr(self.experts, self.attribute)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.experts, self.attribute if name == "weight" else name, value)


def layer_at(model: nn.Module, name: str) -> Any:
    """The module of that name, or else the dense stack."""
    parent, _, attribute = name.rpartition(".")
    holder = model.get_submodule(parent)
    is_dense_stack = attribute in stack_names(holder) and attribute not in holder._modules
    return DenseStack(holder, attribute) if is_dense_stack else model.get_submodule(name)


def stacks_in(model: nn.Module) -> dict[str, Any]:
    """Each stack, dense or packed, by its full name."""
    return {
        f"{prefix}.{name}".lstrip("."): layer_at(module, name)
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name in stack_names(module)
    }


def called_for(layer: nn.Module) -> nn.Module:
    """The module that the model calls to apply the layer's weight."""
    return layer.experts if isinstance(layer, DenseStack) else layer  # type: ignore[no-any-return]


def put_at(model: nn.Module, name: str, layer: nn.Module | nn.Parameter) -> None:
    """A stack is a parameter while it is dense, and a module once it is packed."""
    parent, _, attribute = name.rpartition(".")
    holder = model.get_submodule(parent)
    if attribute in stack_names(holder):
        delattr(holder, attribute)
    setattr(holder, attribute, layer)


def own_weight(layer: nn.Module) -> nn.Parameter | None:
    """None if the weight is computed, as under a parametrization."""
    return own_parameter(called_for(layer), layer.attribute if isinstance(layer, DenseStack) else "weight")


def activated(experts: Any, projected: Any) -> Any:
    """What lies between the two stacks. The model's own gate knows how its rows are arranged."""
    return experts._apply_gate(projected) if experts.has_gate else experts.act_fn(projected)


def experts_of_rows(rows: Tensor, offsets: Tensor) -> Tensor:
    return torch.searchsorted(offsets[:-1], torch.arange(len(rows), device=rows.device), right=True)


def dense_stack_product(x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None) -> Any:
    """`grouped_linear` for a dense [experts, out, in] weight, as transformers would compute it."""
    from transformers.integrations.moe import _grouped_linear

    return _grouped_linear(x, weight, offsets, None if bias is None else bias[experts_of_rows(x, offsets)])


def bias_of(experts: Any, attribute: str) -> Any:
    """[experts, out], or None."""
    return getattr(experts, f"{attribute}_bias") if experts.has_bias else None
