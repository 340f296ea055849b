"""The module that trains with 2:4 sparsity."""

import math
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import nn

from thinmat._backend.autocast import cast
from thinmat._backend.checks import check_float_tensor, holding_its_values
from thinmat._backend.runtime import FLOAT_DTYPES, note_kernel
from thinmat._nn.sparse import SparseLinear
from thinmat._ops.transposable import Operand, as_matrix, compute_dtype, product, prune_operand
from thinmat._weights.packed import PackedWeight, pack

SPARSE_CHOICES = ("weight", "activations", None)

Linear = TypeVar("Linear", bound=nn.Linear)


def check_settings(sparse: str | None, decay: float) -> None:
    if sparse not in SPARSE_CHOICES:
        raise ValueError(f"sparse is {sparse!r}; expected one of {list(SPARSE_CHOICES)}")
    if not 0 <= decay < math.inf:
        raise ValueError(f"decay is {decay}; expected a finite number that is not negative")
    if decay and sparse == "activations":
        raise ValueError("decay acts on pruned weights, and sparse='activations' prunes none")


def common_dtype(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.dtype:
    """Checks the operands of a linear layer, and gives the type of its result."""
    check_float_tensor(x, "x")
    check_float_tensor(weight, "weight")
    dtype = compute_dtype(weight)
    for name, tensor in (("x", x), ("bias", bias)):
        if tensor is not None and tensor.device != weight.device:
            raise ValueError(f"{name} is on {tensor.device}, and the weight is on {weight.device}")
        if tensor is not None and compute_dtype(tensor) != dtype:
            raise TypeError(f"{name} is {tensor.dtype}, and the weight is {weight.dtype}")
    if x.dim() == 0 or x.shape[-1] != weight.shape[-1]:
        raise ValueError(f"x is {list(x.shape)}; expected [..., {weight.shape[-1]}]")
    return dtype


def sparse_activation_product(x: Operand, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Kernels take the sparse side as their weight, so they give the transpose of the result."""
    y = product(weight, x).t().contiguous()
    return y if bias is None else y + bias


class TrainingLinear(nn.Linear):
    """An nn.Linear that prunes its weight, or its input, to transposable 2:4 afresh at every call.

    Its parameters stay dense, and its `state_dict` is an nn.Linear's. `sparse` is "weight", "activations",
    or None for a dense layer. `decay` times each pruned weight is added to that weight's gradient (SR-STE).
    Both may be changed between steps.

    Sparse activations tie each four tokens together, so never use them in a causal model.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        sparse: str | None = "weight",
        decay: float = 0.0,
    ) -> None:
        check_settings(sparse, decay)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.sparse, self.decay = sparse, decay

    @classmethod
    def from_dense(
        cls: type[Linear], module: nn.Linear, *, sparse: str | None = "weight", decay: float = 0.0
    ) -> Linear:
        """Shares the very same parameters, so an optimiser that holds them still works."""
        return share_parameters(module, cls, sparse=sparse, decay=decay)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        check_settings(self.sparse, self.decay)
        x, weight = input, self.weight
        bias: torch.Tensor | None = self.bias
        if self.sparse is None:
            note_kernel("dense")
            return F.linear(x, weight, bias)
        dtype = common_dtype(x, weight, bias)
        bias = None if bias is None else cast(bias, dtype)
        if self.sparse == "weight":
            pruned = prune_operand(weight, dtype, x.requires_grad and torch.is_grad_enabled())
            return product(cast(x, dtype), pruned, bias, float(self.decay))
        pruned = prune_operand(as_matrix(x), dtype, weight.requires_grad and torch.is_grad_enabled())
        return sparse_activation_product(pruned, cast(weight, dtype), bias).view(*x.shape[:-1], len(weight))

    def freeze(self, dtype: torch.dtype | None = None) -> SparseLinear:
        """A SparseLinear that computes what this layer does now. This layer is left as it is.

        If it was trained under autocast, give autocast's type, since rounding can change the mask.
        """
        if self.sparse != "weight":
            raise ValueError(f"its weight is not pruned, since sparse is {self.sparse!r}")
        weight = holding_its_values(self.weight, "weight")
        check_float_tensor(weight, "weight")
        dtype = weight.dtype if dtype is None else dtype
        if dtype not in FLOAT_DTYPES or (weight.is_cuda and dtype == torch.float32):
            raise TypeError(
                f"cannot freeze as {dtype} on {weight.device}; pass dtype=torch.bfloat16 or torch.float16"
            )
        pruned = prune_operand(weight.to(dtype), dtype, with_transpose=False)
        # Packed again, it takes no more bytes than it needs.
        packed = pack(PackedWeight(pruned.data, pruned.descriptor).unpack())
        bias = (
            None
            if self.bias is None
            else nn.Parameter(self.bias.detach().to(dtype, copy=True), self.bias.requires_grad)
        )
        return SparseLinear.from_packed(packed, bias).train(self.training)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, sparse={self.sparse}" + (
            f", decay={self.decay}" if self.decay else ""
        )


def share_parameters(module: nn.Linear, kind: type[Linear], **settings: Any) -> Linear:
    """A layer of another kind around the same weight and bias. It draws no random numbers."""
    if not isinstance(module, nn.Linear):
        raise TypeError(f"module is a {type(module).__name__}; expected an nn.Linear")
    layer = kind(1, 1, device="meta", **settings)
    layer.in_features, layer.out_features = module.in_features, module.out_features
    layer.weight, layer.bias = module.weight, module.bias
    return layer.train(module.training)
