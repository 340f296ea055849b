"""What training layers need around each step of any optimiser of torch.optim's kind.

Before it, they add their decay: only then is the gradient whole, and free of a loss scale. After it, a fixed
mask's zeros are restored, since an optimiser such as Muon mixes a matrix's entries.
"""

import functools
import weakref
from typing import Any

import torch
from torch import optim
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

# These leave a zero alone while its gradient and its state are zero, which saves a pass over the weights.
_ELEMENTWISE = optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adamax, optim.NAdam, optim.RAdam

_layers: "weakref.WeakSet[Any]" = weakref.WeakSet()
_decayed: "weakref.WeakSet[optim.Optimizer]" = weakref.WeakSet()  # a subclass's step may call its base's
_trusted: "weakref.WeakKeyDictionary[optim.Optimizer, object]" = weakref.WeakKeyDictionary()


def watch(layer: torch.nn.Module) -> None:
    """Call it again whenever the layer's mask changes."""
    _register()
    _layers.add(layer)
    _trusted.clear()


def forget(layer: torch.nn.Module) -> None:
    _layers.discard(layer)


@functools.cache
def _register() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _held_by(optimizer: optim.Optimizer, layers: list[Any]) -> list[Any]:
    """In the optimiser's order. A set's differs between processes, and sharded layers must agree on one."""
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    places = {id(each): place for place, each in enumerate(parameters)} if layers else {}
    held = (layer for layer in layers if id(layer.weight) in places)
    return sorted(held, key=lambda layer: places[id(layer.weight)])


def _before_step(optimizer: optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    layers = _held_by(optimizer, [layer for layer in _layers if layer.decay and layer._moves_its_mask])
    if not layers or optimizer in _decayed:
        return None
    _decayed.add(optimizer)

    def add_decay() -> None:
        for layer in layers:  # a fused optimiser divides by the loss scale itself
            layer._add_decay(getattr(optimizer, "grad_scale", None))

    closure = kwargs.get("closure") or next(filter(callable, args[1:2]), None)
    if closure is None:
        add_decay()
        return None

    def closure_with_decay() -> Any:
        loss = closure()
        add_decay()
        return loss

    return args[:1], kwargs | {"closure": closure_with_decay}


def _after_step(optimizer: optim.Optimizer, *_: object) -> None:
    _decayed.discard(optimizer)
    if _trusted.get(optimizer) is optimizer.state:  # load_state_dict replaces it
        return
    layers = _held_by(optimizer, [layer for layer in _layers if layer._keeps_its_mask])
    is_clean = type(optimizer) in _ELEMENTWISE and not torch.compiler.is_compiling()
    for layer in layers:
        tensors = [layer.weight]
        if type(optimizer) in _ELEMENTWISE:  # its momentum may be older than the mask
            state = optimizer.state.get(layer.weight, {}).values()
            tensors += [each for each in state if getattr(each, "shape", None) == layer.weight.shape]
        is_clean = is_clean and not (layer.weight.is_cuda and torch.cuda.is_current_stream_capturing())
        is_clean = is_clean and not any(map(layer._breaks_mask, tensors))
        for each in tensors:
            layer._apply_mask(each)
    if is_clean:
        _trusted[optimizer] = optimizer.state
