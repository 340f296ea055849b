"""What a tensor must be before its address goes to C."""

import torch
from torch import Tensor

from thinmat._backend.runtime import FLOAT_DTYPES, is_plain_call


def check_float_tensor(tensor: Tensor, name: str, others: tuple[torch.dtype, ...] = ()) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; expected a tensor")
    if tensor.dtype not in FLOAT_DTYPES + others:
        raise TypeError(f"{name} is {tensor.dtype}; expected float16, bfloat16 or float32")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} is sparse or nested; expected an ordinary dense tensor")


def check_weight(weight: Tensor, others: tuple[torch.dtype, ...] = ()) -> None:
    check_float_tensor(weight, "weight", others)
    if weight.dim() != 2:
        raise ValueError(f"weight is {list(weight.shape)}; expected [out, in]")


def holding_its_values(tensor: Tensor, name: str) -> Tensor:
    """For calls that bypass the dispatcher: some tensors have an address that does not hold their values."""
    if not is_plain_call(tensor := tensor.detach().resolve_neg()):
        raise TypeError(
            f"{name} must be an ordinary tensor with data, outside torch.compile; "
            f"got a {type(tensor).__name__} on {tensor.device}"
        )
    return tensor
