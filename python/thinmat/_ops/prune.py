"""The patterns that can be packed, and pruning to them by magnitude."""

from typing import Any

import torch

from thinmat._backend import _native
from thinmat._backend.runtime import check_float_tensor, library, run

# The values of thin_pattern.
TWO_FOUR = 1
PATTERN_CODES = {"2:4": TWO_FOUR, "block16": 16, "block32": 32, "block64": 64, "block128": 128}


def pattern_code(pattern: str) -> int:
    if pattern not in PATTERN_CODES:
        raise ValueError(f"pattern is {pattern!r}; expected one of {list(PATTERN_CODES)}")
    return PATTERN_CODES[pattern]


def check_weight(weight: torch.Tensor, others: tuple[torch.dtype, ...] = ()) -> None:
    check_float_tensor(weight, "weight", others)
    if weight.dim() != 2:
        raise ValueError(f"weight is {list(weight.shape)}; expected [out, in]")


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


library.define("prune(Tensor weight, int pattern, float sparsity) -> Tensor")
library.impl("prune", _prune, "CompositeExplicitAutograd")
torch.library.register_fake("thinmat::prune", _allocate, lib=library)
torch.library.register_autograd("thinmat::prune", _backward, setup_context=_remember, lib=library)
