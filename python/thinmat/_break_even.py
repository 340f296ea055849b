"""Whether a block weight is sparse enough to beat the dense product (docs/block-sparsity.md)."""

import math

import torch

from thinmat._block_layout import BLOCK_SIZES
from thinmat._packed import PackedWeight, pack
from thinmat._prune import TWO_FOUR

# The share of empty blocks at which a large layer with many tokens is as fast as dense, by block size.
BREAK_EVEN = {
    "cuda": {16: 0.92, 32: 0.8, 64: 0.6, 128: 0.35},
    "cpu": {16: 0.3, 32: 0.3, 64: 0.3, 128: 0.3},
}


def _sparsity(weight: PackedWeight) -> float:
    block, _, rows, columns, _, kept = weight._descriptor
    return 1 - kept / (math.ceil(rows / block) * math.ceil(columns / block))


def _break_even(weight: PackedWeight) -> float:
    return BREAK_EVEN["cuda" if weight.is_cuda else "cpu"][weight._descriptor[0]]


def below_break_even(weight: PackedWeight) -> str | None:
    """Words for a report, if the weight is."""
    if weight._descriptor[0] == TWO_FOUR or _sparsity(weight) >= _break_even(weight):
        return None
    return (
        f"{_sparsity(weight):.0%} of its blocks of {weight._descriptor[0]} are empty, "
        f"which is below the break-even of {_break_even(weight):.0%} on {weight.device.type}"
    )


def best_block_pattern(weight: torch.Tensor) -> str | None:
    """The one that should be fastest, or None if no block is empty."""
    times: dict[str, float] = {}
    for block in BLOCK_SIZES if weight.numel() else ():
        packed = pack(weight, f"block{block}")
        if _sparsity(packed) == 0:
            break
        times[packed.pattern] = (1 - _sparsity(packed)) / (1 - _break_even(packed))
    return min(reversed(times), key=times.__getitem__, default=None)
