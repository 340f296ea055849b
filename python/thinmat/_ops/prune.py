"""Pruning by magnitude to the patterns that can be packed."""

from typing import Any

import torch

from thinmat._backend import _native
from thinmat._backend.runtime import define_operation, run


def prune_packable(weight: torch.Tensor, pattern: int, sparsity: float) -> torch.Tensor:
    """By magnitude, to 2:4 or to blocks. It can be compiled, and gradients reach the non-zeros."""
    pruned: torch.Tensor = torch.ops.thinmat.prune(weight, pattern, sparsity)
    return pruned


def _allocate(weight: torch.Tensor, pattern: int, sparsity: float) -> torch.Tensor:
    return weight.new_empty(weight.shape)


def _prune(weight: torch.Tensor, pattern: int, sparsity: float) -> torch.Tensor:
    pruned = _allocate(weight, pattern, sparsity)
    run(_native.prune, weight.device, weight, pruned, (pattern, 0, 0), sparsity, None, False)
    return pruned


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(output)


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
    return torch.where(ctx.saved_tensors[0] != 0, grad, 0), None, None


define_operation(
    "prune(Tensor weight, int pattern, float sparsity) -> Tensor", _prune, _allocate, _backward, _remember
)
