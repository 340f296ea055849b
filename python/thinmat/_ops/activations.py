"""The activations that kernels can fuse."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

# In the order of thin_activation.
ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "squared_relu": lambda x: F.relu(x).square(),
}
_CODES = {name: code for code, name in enumerate(ACTIVATIONS)}


def activation_code(activation: str | None) -> int:
    if activation not in _CODES:
        raise ValueError(f"activation is {activation!r}; expected one of {list(_CODES)}")
    return _CODES[activation]


def activate(x: Tensor, activation: str | None) -> Tensor:
    """For sums that no kernel sees whole."""
    return ACTIVATIONS[activation](x)


def activation_backward(grad: Tensor, before: Tensor, activation: str) -> Tensor:
    """The gradient of an activation's input, given that input."""
    if activation == "relu":
        return torch.where(before > 0, grad, 0)
    if activation == "squared_relu":
        return before.relu().mul(2).mul(grad)
    if activation == "silu":
        result: Tensor = torch.ops.aten.silu_backward(grad, before)
        return result
    form = "none" if activation == "gelu" else "tanh"
    through_gelu: Tensor = torch.ops.aten.gelu_backward(grad, before, approximate=form)
    return through_gelu
