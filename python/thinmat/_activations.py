"""The activations that kernels can fuse."""

import torch
import torch.nn.functional as F

# The values of thin_activation.
ACTIVATION_CODES = {None: 0, "relu": 1, "gelu": 2, "gelu_tanh": 3, "silu": 4, "squared_relu": 5}


def activation_code(activation: str | None) -> int:
    if activation not in ACTIVATION_CODES:
        raise ValueError(f"activation is {activation!r}; expected one of {list(ACTIVATION_CODES)}")
    return ACTIVATION_CODES[activation]


def activate(x: torch.Tensor, activation: str | None) -> torch.Tensor:
    """For sums that no kernel sees whole."""
    if activation in ("gelu", "gelu_tanh"):
        result: torch.Tensor = F.gelu(x, approximate="none" if activation == "gelu" else "tanh")
        return result
    if activation == "squared_relu":
        return x.relu().square()
    return x if activation is None else F.silu(x) if activation == "silu" else x.relu()


def activation_backward(grad: torch.Tensor, before: torch.Tensor, activation: str) -> torch.Tensor:
    """The gradient of an activation's input, given that input."""
    if activation == "relu":
        return torch.where(before > 0, grad, 0)
    if activation == "squared_relu":
        return before.relu().mul(2).mul(grad)
    if activation == "silu":
        result: torch.Tensor = torch.ops.aten.silu_backward(grad, before)
        return result
    form = "none" if activation == "gelu" else "tanh"
    through_gelu: torch.Tensor = torch.ops.aten.gelu_backward(grad, before, approximate=form)
    return through_gelu
