"""Pruning by magnitude to the patterns that can be packed."""

from typing import Any

import torch
from torch import Tensor

from thinmat._backend import _native
from thinmat._backend.runtime import define_operation, run


def prune_packable(weight: Tensor, pattern: int, sparsity: float) -> Tensor:
    """By magnitude, to 2:4 or to blocks. It can be compiled, and gradients reach the non-zeros."""
    pruned: Tensor = torch.ops.thinmat.prune(weight, pattern, sparsity)
    return pruned


def _allocate(weight: Tensor, pattern: int, sparsity: float) -> Tensor:
    return weight.new_empty(weight.shape)


def _prune(weight: Tensor, pattern: int, sparsity: float) -> Tensor:
    pruned = _allocate(weight, pattern, sparsity)
    run(_native.prune, weight.device, weight, pruned, (pattern, 0, 0), sparsity, None, False)
    return pruned


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(output)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return torch.where(ctx.saved_tensors[0] != 0, grad, 0), None, None


define_operation(
    "prune(Tensor weight, int pattern, float sparsity) -> Tensor", _prune, _allocate, _backward, _remember
)
