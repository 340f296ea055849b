"""LoRA on packed experts. peft adds an adapter to a dense stack, and here it runs beside the packed one."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from thinmat._integrations.wrapping import around
from thinmat._nn.grouped import GroupedLinear
from thinmat._nn.packed import frozen
from thinmat._nn.stacks import dense_stack_product, put_at, stack_names

_LAYERS = "peft.tuners.lora.layer"
_ASIDE = "_thinmat_stacks"  # on the module of experts, so that a copy of it gets its own


@contextlib.contextmanager
def posing_as_parameters(model: nn.Module) -> Iterator[None]:
    """peft looks for experts among the parameters, so each packed stack gives way to an empty one."""
    for experts in list(model.modules()):
        for name in stack_names(experts):
            if isinstance(stack := getattr(experts, name), GroupedLinear):
                vars(experts).setdefault(_ASIDE, {})[name] = stack
                weight = stack.weight
                empty = torch.empty((), dtype=weight.dtype, device=weight.device).expand(weight.shape)
                put_at(experts, name, frozen(empty.mT if experts.is_transposed else empty))
    try:
        yield
    finally:
        for experts in list(model.modules()):
            for name, stack in vars(experts).pop(_ASIDE, {}).items():
                put_at(experts, name, stack)


def packed_stack_under(wrapper: Any) -> nn.Module | None:
    """If it is peft's ParamWrapper, and adapts one."""
    name = vars(wrapper).get("parameter_name")
    return wrapper.get_base_layer()._modules.get(name) if name and "base_layer" in wrapper._modules else None


@around(_LAYERS, "ParamWrapper.get_param")
def _get_param(original: Callable[..., Any], wrapper: Any) -> Any:
    stack = packed_stack_under(wrapper)
    return original(wrapper) if stack is None else stack.weight


@around(_LAYERS, "ParamWrapper._activate_lora")
def _activate(original: Callable[..., Any], wrapper: Any, active_adapters: list[str]) -> Any:
    if (stack := packed_stack_under(wrapper)) is None:
        return original(wrapper, active_adapters)
    return stack.register_forward_hook(functools.partial(_add_adapters, wrapper, active_adapters))


def _add_adapters(wrapper: Any, names: list[str], _: object, inputs: tuple[Any, ...], y: Tensor) -> Tensor:
    x, offsets = inputs[:2]
    for name in (each for each in names if each in wrapper.lora_A):
        rank = wrapper.r[name]
        spare = -rank % 8  # PyTorch wants rows of whole 16-byte pieces
        a = F.pad(wrapper.lora_A[name].weight.unflatten(0, (-1, rank)), (0, 0, 0, spare))
        b = F.pad(wrapper.lora_B[name].weight.unflatten(1, (rank, -1)).permute(2, 0, 1), (0, spare))
        narrow = dense_stack_product(x, a.to(x.dtype), offsets, None)
        y = y + wrapper.scaling[name] * dense_stack_product(narrow, b.to(x.dtype).contiguous(), offsets, None)
    return y
