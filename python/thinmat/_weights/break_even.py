"""Whether a block weight is sparse enough to beat the dense product (src/block/break_even.c)."""

import math

import torch

from thinmat._backend import _native
from thinmat._weights.formats import Blocks
from thinmat._weights.masks import BLOCK_SIZES
from thinmat._weights.packed import PackedWeight, pack


def _assess(weight: PackedWeight) -> tuple[float, float, float]:
    """The share of its blocks that is empty, the share that must be, and the relative time of a kept
    value."""
    descriptor = weight._descriptor
    places = math.prod(descriptor.format.stored_shapes(descriptor.rows, descriptor.columns, 0)[1])
    return 1 - descriptor.blocks / places, *_native.break_even(
        weight.is_cuda, descriptor.dtype_code, descriptor.pattern
    )


def below_break_even(weight: PackedWeight) -> str | None:
    """Words for a report, if the weight is."""
    if not isinstance(kind := weight._descriptor.format, Blocks):
        return None
    empty, needed, _ = _assess(weight)
    words = (
        f"{empty:.0%} of its blocks of {kind.code} are empty, which is below the break-even of {needed:.0%}"
    )
    return f"{words} on {weight.device.type}" if empty < needed else None


def best_block_pattern(weight: torch.Tensor) -> str | None:
    """The one that should be fastest, or else the nearest to its break-even. None if no block is empty."""
    ranks: dict[str, tuple[bool, float]] = {}
    for block in BLOCK_SIZES if weight.numel() else ():
        empty, needed, cost = _assess(packed := pack(weight, f"block{block}"))
        if not empty:
            break
        ranks[packed.pattern] = (True, needed - empty) if empty < needed else (False, (1 - empty) * cost)
    return min(reversed(ranks), key=ranks.__getitem__, default=None)
