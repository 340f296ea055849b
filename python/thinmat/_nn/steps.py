"""What training layers need around each step of any optimiser of torch.optim's kind.

Before it, a moving mask adds its decay: only then is the gradient whole, and free of a loss scale. After it,
a fixed mask's zeros are restored.
"""

import functools
import weakref
from typing import Any

import torch
from torch import optim
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

# These step each value by its own gradient. Others, such as Muon, would mix that of the zeros into the rest.
_ELEMENTWISE = optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adamax, optim.NAdam, optim.RAdam

_layers: "weakref.WeakSet[Any]" = weakref.WeakSet()
_prepared: "weakref.WeakSet[optim.Optimizer]" = weakref.WeakSet()  # a subclass's step may call its base's


def watch(layer: torch.nn.Module) -> None:
    _register()
    _layers.add(layer)


def forget(layer: torch.nn.Module) -> None:
    _layers.discard(layer)


@functools.cache
def _register() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _held_by(optimizer: optim.Optimizer, layers: list[Any]) -> list[Any]:
    """In the optimiser's order. A set's differs between processes, and sharded layers must agree on one."""
    owners = {id(layer.weight): layer for layer in layers}
    parameters = (each for group in optimizer.param_groups for each in group["params"]) if layers else ()
    return [owners[id(each)] for each in parameters if id(each) in owners]


def _before_step(optimizer: optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    mixes = type(optimizer) not in _ELEMENTWISE
    wanted = [
        each for each in _layers if (each.decay and each._moves_its_mask) or (mixes and each._keeps_its_mask)
    ]
    layers = _held_by(optimizer, wanted)
    if not layers or optimizer in _prepared:
        return None
    _prepared.add(optimizer)

    def prepare() -> None:
        for layer in layers:
            if layer._moves_its_mask:  # a fused optimiser divides by the loss scale itself
                layer._add_decay(getattr(optimizer, "grad_scale", None))
            elif layer.weight.grad is not None:
                layer._apply_mask(layer.weight.grad)

    closure = kwargs.get("closure") or next(filter(callable, args[1:2]), None)
    if closure is None:
        prepare()
        return None

    def prepared_closure() -> Any:
        loss = closure()
        prepare()
        return loss

    return args[:1], kwargs | {"closure": prepared_closure}


def _after_step(optimizer: optim.Optimizer, *_: object) -> None:
    _prepared.discard(optimizer)
    for layer in rely_on(optimizer):
        layer._apply_mask(layer.weight)


def rely_on(optimizer: optim.Optimizer) -> list[Any]:
    """The layers whose zeros it will restore. They stop masking their gradients."""
    layers = _held_by(optimizer, [layer for layer in _layers if layer._keeps_its_mask])
    for layer in layers:
        layer._rely_on_optimizer()
    return layers
