"""Whether a block weight is sparse enough to beat the dense product (docs/block-sparsity.md)."""

import math

import torch

from thinmat._ops.prune import TWO_FOUR
from thinmat._weights.layout import BLOCK_SIZES
from thinmat._weights.packed import PackedWeight, pack

# The share of empty blocks at which a large layer with many tokens is as fast as dense, by block size.
_GPU_16_BIT = {16: 0.8, 32: 0.4, 64: 0.3, 128: 0.1}
_GPU_FP32 = {16: 0.8, 32: 0.75, 64: 0.7, 128: 0.7}
_CPU = dict.fromkeys(BLOCK_SIZES, 0.2)

# A kept value's time goes as the block size to this power.
_SIZE_EXPONENT = -0.55


def _sparsity(weight: PackedWeight) -> float:
    block, _, rows, columns, _, kept = weight._descriptor
    return 1 - kept / (math.ceil(rows / block) * math.ceil(columns / block))


def _break_even(weight: PackedWeight) -> float:
    shares = _CPU if not weight.is_cuda else _GPU_FP32 if weight.dtype == torch.float32 else _GPU_16_BIT
    return shares[weight._descriptor[0]]


def below_break_even(weight: PackedWeight) -> str | None:
    """Words for a report, if the weight is."""
    if weight._descriptor[0] == TWO_FOUR or _sparsity(weight) >= _break_even(weight):
        return None
    return (
        f"{_sparsity(weight):.0%} of its blocks of {weight._descriptor[0]} are empty, "
        f"which is below the break-even of {_break_even(weight):.0%} on {weight.device.type}"
    )


def best_block_pattern(weight: torch.Tensor) -> str | None:
    """The one that should be fastest, or else the nearest to its break-even. None if no block is empty."""
    ranks: dict[str, tuple[bool, float]] = {}
    for block in BLOCK_SIZES if weight.numel() else ():
        packed = pack(weight, f"block{block}")
        kept, shortfall = 1 - _sparsity(packed), _break_even(packed) - _sparsity(packed)
        if kept == 1:
            break
        ranks[packed.pattern] = (True, shortfall) if shortfall > 0 else (False, kept * block**_SIZE_EXPONENT)
    return min(reversed(ranks), key=ranks.__getitem__, default=None)
